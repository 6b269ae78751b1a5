/* Chooses a seed's options, and then its steps. See generate.h. */
#include "generate.h"

static int roll_live_rank(int unwanted)
{
    for (;;) {
        const int who = live[roll(live_count)];
        if (who != unwanted) {
            return who;
        }
    }
}

void generate(unsigned seed, bed_t bed)
{
    static struct {
        void (*write)(link_t *link);
        unsigned weight;
    } steps[] = {{step_send, 60},
                 {step_receive, 45},
                 {step_probe, 15},
                 {step_active, 20},
                 {step_fetch, 25},
                 {step_stream_send, 15},
                 {step_stream_receive, 15},
                 {step_gather, 3},
                 {step_flood, 3},
                 {step_drain, 2},
                 {step_transfer, 40},
                 {step_atomic, 30},
                 {step_count, 8},
                 {step_order, 8},
                 {step_publish, 10},
                 {step_forward, 5},
                 {step_wait, 50},
                 {step_pause, 3},
                 {step_busy, 4},
                 {step_close, 2},
                 {step_leave, 1}};
    link_t *link = NULL;

    seed_dice(seed);
    program->bed = bed;
    program->ranks = live_count = 2 + roll(MAX_RANKS - 1);
    program->sleeps = one_in(3);
    program->handles_errors = bed == BED_TCP && one_in(2);
    program->has_listeners = program->handles_errors && one_in(2);
    flood_bytes = flood_bytes_left = one_in(5) ? 200 << 20 : roll_size(8 << 20);
    pause_ms_left = one_in(8) ? 3000 : 400;

    /* Each program lacks some kinds of step, so that no kind always hides the faults of another. */
    for (size_t i = 1; i < COUNT_OF(steps); i++) {
        const bool is_atomic = steps[i].write == step_atomic || steps[i].write == step_count;
        /* UCX has no atomics over tcp with peer error handling. */
        steps[i].weight *= !one_in(5) && !(is_atomic && program->handles_errors);
    }
    for (unsigned left = 100 + roll(700); left > 0;) {
        const unsigned which = roll(COUNT_OF(steps));
        if (roll(steps[0].weight) >= steps[which].weight) {
            continue;
        }
        if (link == NULL || link->channel == 0 || one_in(4)) {
            const int from = roll_live_rank(-1);
            link = connected(from, roll_live_rank(from));
        }
        steps[which].write(link);
        left--;
    }
    while (live_count > 0) {
        leave(roll_live_rank(-1));
    }
}

/* What the slots hold before a round, and must hold after it. Each thread has its own. */
#include <tools/perftest/run.h>

#include <stdlib.h>
#include <string.h>

/* Differs with the operation, thread and direction, so that a stale or stray message shows. */
static uint64_t perf_payload_seed(const perf_run_t *run, uint64_t index, bool from_server)
{
    return (2 * ((run->first + index) * run->params.threads + run->thread) + from_server + 1) *
           0x9e3779b97f4a7c15ul;
}

/* Leaves the gaps between the pieces as they are. */
static void perf_payload_fill(const perf_run_t *run, const perf_area_t *area, char *slot,
                              uint64_t index, bool from_server)
{
    const perf_params_t *params = &run->params;
    uint64_t word = perf_payload_seed(run, index, from_server);
    char *piece = slot;

    for (size_t i = 0; i < params->piece_count; i++) {
        size_t size = params->pieces[i];

        for (size_t at = 0; at < size; at += sizeof(word)) {
            word = word * 6364136223846793005ul + 1;
            if (size - at >= sizeof(word)) {
                memcpy(piece + at, &word, sizeof(word));
            } else {
                memcpy(piece + at, &word, size - at);
            }
        }
        piece += area->is_split ? perf_piece_step(params, i) : size;
    }
    if (area->span > 0) {
        slot[area->span - 1] = perf_payload_marker(index);
    }
}

void perf_payload_store(const perf_run_t *run, char *slot, const char *data)
{
    const perf_params_t *params = &run->params;

    if (!run->in.is_split) {
        perf_area_write(&run->in, slot, data, run->receive_length);
        return;
    }
    for (size_t i = 0; i < params->piece_count; i++) {
        perf_area_write(&run->in, slot, data, params->pieces[i]);
        slot += perf_piece_step(params, i);
        data += params->pieces[i];
    }
}

/* Every other word is 0, which is what compare-and-swap looks for, so both outcomes occur. */
static uint64_t perf_word_before(const perf_run_t *run, uint64_t index)
{
    bool is_polled = run->params.test->pattern == PERF_PING_PONG;

    return is_polled || (run->first + index) % 2 == 0 ? 0 : perf_payload_seed(run, index, false);
}

static uint64_t perf_word_after(perf_op_t op, uint64_t before)
{
    if (op == PERF_ADD || op == PERF_FADD) {
        return before + PERF_OPERAND;
    }
    return op == PERF_SWAP || before == 0 ? PERF_OPERAND : before;
}

/* Makes the start of an area equal to its image. */
static void perf_payload_upload(const perf_area_t *area, size_t length)
{
    if (area->gpu != NULL) {
        perf_gpu_copy(area->gpu, area->base, area->image, length);
    }
}

void perf_payload_prepare(const perf_run_t *run, uint64_t count)
{
    bool is_atomic = perf_op_is_atomic(run->params.test->op);
    size_t size = run->params.size;
    size_t in_length = run->is_sink ? ucs_max(count * run->stride, run->in.span) : 0;
    size_t out_length = run->is_source ? ucs_max(count * run->stride, run->out.span) : 0;
    uint64_t operand = PERF_OPERAND;

    memset(run->signals.image, 0, run->slots * sizeof(uint64_t));
    memset(run->in.image, 0, in_length);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t word = perf_word_before(run, i);
        char *out = run->out.image + i * run->stride;

        if (run->is_sink && is_atomic) {
            memcpy(run->in.image + i * run->stride, &word, size);
        }
        /* UCP takes the new value of a compare-and-swap from where its result will go. */
        if (run->is_source && is_atomic) {
            memcpy(out, &operand, size);
        } else if (run->is_source) {
            perf_payload_fill(run, &run->out, out, i, run->role == PERF_SERVER);
        }
    }
    perf_payload_upload(&run->signals, run->slots * sizeof(uint64_t));
    perf_payload_upload(&run->in, in_length);
    perf_payload_upload(&run->out, out_length);
}

static void perf_payload_compare(const char *what, uint64_t number, const void *actual,
                                 const void *expected, size_t length)
{
    const uint8_t *is = actual;
    const uint8_t *should_be = expected;
    size_t at = 0;

    if (memcmp(actual, expected, length) == 0) {
        return;
    }
    while (at + 1 < length && is[at] == should_be[at]) {
        at++;
    }
    perf_fail("wrong data: byte %zu of %s %lu is 0x%02x instead of 0x%02x", at, what, number,
              is[at], should_be[at]);
}

void perf_payload_check_slot(const perf_run_t *run, uint64_t index)
{
    perf_op_t op = run->params.test->op;
    char *expected = perf_allocated(calloc(1, run->stride));

    if (perf_op_is_atomic(op)) {
        uint64_t after = perf_word_after(op, perf_word_before(run, index));

        memcpy(expected, &after, run->params.size);
    } else {
        perf_payload_fill(run, &run->in, expected, index, run->role == PERF_CLIENT);
    }
    perf_payload_compare("payload", run->first + index,
                         perf_area_read(&run->in, index * run->stride, run->stride), expected,
                         run->stride);
    free(expected);
}

void perf_payload_check(const perf_run_t *run, uint64_t count)
{
    perf_op_t op = run->params.test->op;
    const uint64_t raised = op == PERF_PUT_SIGNAL && run->is_sink;
    const uint64_t *signals = perf_area_read(&run->signals, 0, count * sizeof(*signals));

    for (uint64_t i = 0; i < count; i++) {
        uint64_t before = perf_word_before(run, i);

        if (run->is_source && perf_op_is_atomic(op) && op != PERF_ADD) {
            perf_payload_compare("result", run->first + i,
                                 perf_area_read(&run->out, i * run->stride, run->params.size),
                                 &before, run->params.size);
        }
        if (run->is_sink) {
            perf_payload_check_slot(run, i);
        }
        perf_payload_compare("signal", run->first + i, &signals[i], &raised, sizeof(raised));
    }
}

/* Causing a round's fault, once the pairs that it may harm are marked. */
#include "../model/mlx5_model.h"
#include "chaos.h"

#include <netinet/in.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

enum {
    MAX_FD = 256,
    EVERY_RAIL = -1
};

static void harm_pair(int one, int other)
{
    ledger->ends[this_round][one][other].is_harmed = true;
    ledger->ends[this_round][other][one].is_harmed = true;
}

static void harm_rank(int victim)
{
    for (int peer = 0; peer < RANKS; peer++) {
        harm_pair(victim, peer);
    }
}

/* Failover must hide the loss of one rail from everything but a NIC's atomics. */
static void harm_rail_of(int victim)
{
    if (!plan.has_two_rails || !plan.has_failover || plan.has_nic_atomics) {
        harm_rank(victim);
    }
}

/* By a timer, so that it may come anywhere inside the library. */
static void die_soon(void)
{
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    struct itimerspec when = {.it_value.tv_nsec = 1 + roll(2000000)};
    timer_t timer;

    ledger->is_doomed[rank] = true;
    REQUIRE(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0 &&
                timer_settime(timer, 0, &when, NULL) == 0,
            "no timer: %m");
}

/* Only once the peer's end is known to be ours. Before that, it may get another made for it. */
static bool close_by_force(void)
{
    link_t *link = &links[this_round][roll(RANKS)];

    if (link->ep == NULL || !link->has_heard) {
        return false;
    }
    harm_pair(rank, link->peer);
    link->own->is_broken = true;
    link_close(link, true);
    return true;
}

/* The subnets are those of test/behaviour/rails/links. */
static void reset_connections(int rail)
{
    static const uint32_t subnets[] = {0xc6336400, 0xcb007100};
    const struct sockaddr nobody = {.sa_family = AF_UNSPEC};

    for (int fd = 0; fd < MAX_FD; fd++) {
        struct sockaddr_in address = {0};
        socklen_t length = sizeof(address);
        if (getpeername(fd, (struct sockaddr *)&address, &length) == 0 &&
            address.sin_family == AF_INET &&
            (rail == EVERY_RAIL || (ntohl(address.sin_addr.s_addr) & ~0xffU) == subnets[rail])) {
            (void)!connect(fd, &nobody, sizeof(nobody));
        }
    }
}

static bool set_tcp_link(const char *verb, int rail)
{
    char command[64];

    snprintf(command, sizeof(command), "\"$TEST_LINKS\" %s %d 2>/dev/null", verb, rail);
    return system(command) == 0;
}

static void fail_a_wqe(const struct mlx5_model *model)
{
    /* No answer, a remote key, a local key, and a fault of the peer's device. */
    static const uint8_t syndromes[] = {0x15, 0x15, 0x13, 0x04, 0x14};
    const unsigned nth = 1 + roll(30);

    model->fail_wqe(nth, MLX5_MODEL_ANY, syndromes[roll(COUNT_OF(syndromes))]);
}

static void strike_the_model(const fault_t *fault, const struct mlx5_model *model)
{
    harm_rail_of(rank);
    if (fault->kind == FAULT_WQE) {
        fail_a_wqe(model);
    } else if (fault->kind == FAULT_PORT) {
        model->set_port(fault->rail, false);
    } else if (fault->kind == FAULT_DEVICE) {
        model->fail_device(fault->rail);
    } else if (fault->kind == FAULT_SILENCE) {
        model->set_link(fault->rail, false);
    } else {
        harm_rank(rank);
        model->set_link(0, false);
        model->set_link(1, false);
    }
}

/* Returns false if it is too early. */
bool fault_strike(const fault_t *fault)
{
    if (fault->kind == FAULT_FORCED_CLOSE) {
        return close_by_force();
    }
    if (fault->kind == FAULT_KILL) {
        harm_rank(rank);
        die_soon();
    } else if (plan.bed >= BED_MLX5) {
        strike_the_model(fault, mlx5_model_find());
    } else if (fault->kind == FAULT_RESET) {
        harm_rail_of(rank);
        reset_connections(fault->rail);
    } else if (fault->kind == FAULT_ISOLATE) {
        harm_rank(rank);
        reset_connections(EVERY_RAIL);
    } else {
        for (int each = 0; each < RANKS; each++) {
            harm_rail_of(each);
        }
        REQUIRE(set_tcp_link("cut", fault->rail), "cannot cut a link");
    }
    return true;
}

/* A WQE that has not failed yet must not do so in the next round. */
void fault_disarm(const fault_t *fault)
{
    if (fault->kind == FAULT_WQE) {
        mlx5_model_find()->fail_wqe(0, MLX5_MODEL_ANY, 0);
    }
}

void fault_mend(const fault_t *fault)
{
    if (plan.bed == BED_TCP_RAILS && fault->kind == FAULT_SILENCE) {
        set_tcp_link("mend", fault->rail);
    } else if (plan.bed >= BED_MLX5 && worker != NULL) {
        mlx5_model_find()->set_link(0, true);
        mlx5_model_find()->set_link(1, true);
    }
}

/* What a seed stands for: the bed, the settings, and each round's fault. */
#include "chaos.h"

#include <stdlib.h>
#include <string.h>

#define ONE_OF(...)                                                                                \
    ((const char *[]){__VA_ARGS__}[roll(sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *))])

plan_t plan;

const char *const bed_names[] = {"shm",       "tcp",      "tcp*2",     "rc_mlx5",
                                 "rc_mlx5*2", "rc_verbs", "rc_verbs*2"};

static const char *const fault_names[] = {"none",    "kill", "forced close", "reset", "silence",
                                          "isolate", "wqe",  "port",         "device"};

static void set(const char *name, const char *value)
{
    size_t used = strlen(plan.settings);
    snprintf(plan.settings + used, sizeof(plan.settings) - used, "UCX_%s=%s ", name, value);
}

static fault_kind_t roll_fault_kind(int round)
{
    /* Silence on tcp takes seconds to notice. A port or a device does not come back in time. */
    static const uint8_t weights[][FAULT_COUNT] = {[BED_SHM] = {2, 3, 3},
                                                   [BED_TCP] = {2, 3, 3, 0, 0, 3},
                                                   [BED_TCP_RAILS] = {2, 4, 4, 14, 1, 3},
                                                   [BED_MLX5] = {1, 3, 3, 0, 3, 2, 8, 4, 4}};
    const uint8_t *weight = weights[plan.bed < BED_MLX5 ? plan.bed : BED_MLX5];

    for (;;) {
        fault_kind_t kind = roll(round == ROUNDS - 1 ? FAULT_COUNT : FAULT_PORT);
        if (roll(16) < weight[kind]) {
            return kind;
        }
    }
}

static void roll_faults(void)
{
    unsigned killed = 0;

    for (int round = 0; round < ROUNDS; round++) {
        fault_t *fault = &plan.faults[round];
        do {
            *fault = (fault_t){.kind = roll_fault_kind(round)};
            fault->rank = roll(RANKS);
        } while ((killed >> fault->rank & 1) ||
                 (fault->kind == FAULT_KILL && __builtin_popcount(killed) == RANKS - 2));
        fault->step = roll(STEPS * 5 / 4);
        fault->is_warm = roll(3) > 0;
        fault->rail = plan.has_two_rails ? roll(2) : 0;
        killed |= fault->kind == FAULT_KILL ? 1U << fault->rank : 0;
    }
}

/* Without cuda_ipc, all GPU data is staged through the host. */
static void set_transports(const char *names)
{
    char list[64];

    snprintf(list, sizeof(list), "%s%s", names,
             plan.has_gpu ? ONE_OF(",cuda", ",cuda", ",cuda_copy") : "");
    set("TLS", list);
}

static void roll_transport_settings(void)
{
    if (plan.bed == BED_SHM) {
        set_transports(ONE_OF("sm", "sm", "sm", "posix"));
    } else if (plan.bed < BED_MLX5) {
        set_transports("tcp");
        set("KEEPALIVE_INTERVAL", "1s");
        set("TCP_CONNECT_TIMEOUT", "4s");
        set("TCP_SNDBUF", ONE_OF("auto", "auto", "32K"));
    } else {
        set_transports(plan.bed < BED_VERBS ? "rc_mlx5" : "rc_verbs");
        set("NET_DEVICES", plan.has_two_rails ? "mlx5_0:1,mlx5_1:1" : "mlx5_0:1");
        set("KEEPALIVE_INTERVAL", "100ms");
        set("IB_TIMEOUT", "2ms");
        set("IB_CONNECT_TIMEOUT", "3s");
        set("IB_TX_QUEUE_LEN", ONE_OF("256", "16"));
        set("IB_RX_QUEUE_LEN", ONE_OF("128", "32"));
        set("ATOMIC_MODE", plan.has_nic_atomics ? "device" : "cpu");
    }
}

void plan_make(unsigned seed)
{
    static const bed_t beds[] = {BED_SHM,         BED_TCP, BED_TCP_RAILS, BED_MLX5, BED_MLX5_RAILS,
                                 BED_VERBS_RAILS, BED_SHM, BED_TCP_RAILS, BED_VERBS};

    seed_dice((uint64_t)seed << 8);
    plan = (plan_t){.seed = seed, .bed = beds[seed % COUNT_OF(beds)], .has_gpu = seed % 4 == 0};
    plan.has_two_rails = strchr(bed_names[plan.bed], '*') != NULL;
    plan.has_failover = roll(4) < (plan.has_two_rails ? 3 : 1);
    plan.has_nic_atomics = plan.bed >= BED_MLX5 && roll(3) == 0;
    plan.sleeps = roll(2);

    roll_transport_settings();
    plan.is_tight = roll(2);
    set("UNEXPECTED_BUDGET", plan.is_tight ? ONE_OF("256K", "16K") : "64M");
    set("RNDV_THRESH", ONE_OF("auto", "auto", "1K", "100K"));
    set("RNDV_SCHEME", ONE_OF("auto", "auto", "get_zcopy", "put_zcopy", "am"));
    set("MAX_RMA_RAILS", ONE_OF("1", "2"));
    roll_faults();
}

void plan_describe(char *text, size_t size)
{
    int used = snprintf(text, size, "%s, %s", plan.has_failover ? "failover" : "peer",
                        plan.sleeps ? "sleeping" : "polling");

    for (const fault_t *fault = plan.faults; fault < plan.faults + ROUNDS; fault++) {
        used += snprintf(text + used, size - used, "; %s (rank %d, step %d, rail %d)",
                         fault_names[fault->kind], fault->rank, fault->step, fault->rail);
    }
    snprintf(text + used, size - used, "; %s", plan.settings);
}

void plan_apply(void)
{
    const char *tcp_rails = rank % 2 ? "b0,b1" : "a0,a1";

    setenv("UCX_NET_DEVICES", plan.bed == BED_TCP_RAILS ? tcp_rails : "lo", 1);
    for (char *each = strtok(plan.settings, " "); each != NULL; each = strtok(NULL, " ")) {
        putenv(each);
    }
}

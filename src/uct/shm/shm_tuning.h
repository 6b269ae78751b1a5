/*
 * Everything that depends on who made the CPU: how shm fills its rings, and the default costs of
 * shm and cma. UCX_CPU_TUNING selects one set of values. Every set is correct on every CPU.
 *
 * A figure here is the speed with a tuning over the speed with that tuning alone switched off. Two
 * cores are "near" if they share a cache, and "far" if not, as in two core complexes of an AMD CPU.
 */
#pragma once

#include <uct/base/costs.h>

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    /*
     * The producer times its reads of the consumer's position, and takes the consumer to be far if
     * they last longer than far_ns. It writes long records for a far consumer with non-temporal
     * stores: see UCT_RING_STREAMING_MIN.
     */
    bool measures_distance;
    int64_t far_ns;

    /*
     * The home of a busy ring grows to 2 MiB, which outgrows the consumer's L2 cache. An AMD core
     * is slow to write a line that another core's L2 cache holds. On Zen 4 a ping-pong of 4 KiB
     * between near cores gains 1.7 times. No home grows once an interface has over four peers.
     */
    bool widens_home;

    /*
     * The cache lines that stay unused behind a long record, in a ring that may grow, once the
     * consumer has been measured to be near. The consumer's hardware prefetcher then takes these
     * lines, and not the ones that the producer will write next. On Zen 4 a ping-pong of 1 KiB
     * gains 1.4 times with one peer and 1.13 times with eight; one of 4 KiB gains 1.8 and 1.06
     * times.
     */
    uint8_t gap_lines;

    /*
     * Long records are copied with vector moves, and not with glibc's REP MOVSB. Between near cores
     * that gains 1.1 to 1.2 times on Zen 3. Zen 4 gains nothing, and on Zen 5 REP MOVSB is up to
     * 1.8 times as fast.
     */
    bool copies_by_vectors;

    /*
     * The first empty progress call after a send prefetches the ring's next lines for writing. On
     * the CPUs of the generic set, an exchange of 2 to 12 KiB gains up to 1.2 times.
     */
    bool prefetches_when_idle;

    const uct_costs_t *shm_costs;
    const uct_costs_t *cma_costs;
} uct_shm_tuning_t;

/* Returns the set that UCX_CPU_TUNING names, or by default the one for this host's CPU. */
uct_shm_tuning_t uct_shm_tuning(void);

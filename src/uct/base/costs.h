/*
 * What the transports whose work a CPU does are assumed to cost. ucp chooses protocols from these
 * figures, and ucx_info --calibrate measures them on a host and writes them as settings.
 */
#ifndef UCT_COSTS_H
#define UCT_COSTS_H

#include <ucs/arch/cpu.h>
#include <ucs/config/settings.h>

/* A CPU's speed depends on how far into a message it is. */
typedef enum {
    UCT_TIER_SMALL,  /* it is getting under way */
    UCT_TIER_HOT,    /* the data fits in the core's own cache; this is the nominal bandwidth */
    UCT_TIER_CACHE,  /* in the cache that the cores share */
    UCT_TIER_MEMORY, /* in neither */
    UCT_TIER_COUNT
} uct_tier_t;

static inline size_t uct_tier_end(unsigned tier)
{
    static const size_t ends[UCT_TIER_COUNT] = {8 << 10, 512 << 10, 2 << 20, SIZE_MAX};
    return ends[tier];
}

/* In settings, 0 or less stands for the default. */
typedef struct {
    double overhead;
    double latency;
    double bandwidths[UCT_TIER_COUNT];
} uct_costs_t;

/*
 * The defaults, from virtual machines with an AMD Milan and an Intel Ice Lake. On the Milan, the
 * ring's figures lie between those within a group of cores and those across two.
 */
static inline uct_costs_t uct_shm_costs(void)
{
    return ucs_cpu_has_core_groups() ? (uct_costs_t){55e-9, 160e-9, {13e9, 13e9, 12e9, 5e9}}
                                     : (uct_costs_t){45e-9, 95e-9, {9e9, 10e9, 9e9, 6e9}};
}

static inline uct_costs_t uct_cma_costs(void)
{
    return ucs_cpu_has_core_groups() ? (uct_costs_t){3.3e-6, 0, {10e9, 9.5e9, 8.5e9, 3.5e9}}
                                     : (uct_costs_t){1e-6, 0, {14e9, 14e9, 7.8e9, 3.3e9}};
}

static inline uct_costs_t uct_tcp_costs(void)
{
    return (uct_costs_t){1.6e-6, 0.8e-6, {2.7e9, 7.5e9, 5e9, 3.7e9}};
}

#define UCT_COST_SETTING(name, auto_text, doc, kind, type, field)                                  \
    {                                                                                              \
        name, auto_text, doc, UCS_SETTING_##kind, offsetof(type, costs.field), NULL                \
    }

/* Rows for a table of settings whose struct has a uct_costs_t named costs. */
#define UCT_COST_SETTINGS(prefix, type)                                                            \
    UCT_COST_SETTING(prefix "OVERHEAD", "0", "Assumed CPU time for a call. 0 is built in.", TIME,  \
                     type, overhead),                                                              \
        UCT_COST_SETTING(prefix "LATENCY", "0", "Assumed time on the way. 0 is built in.", TIME,   \
                         type, latency),                                                           \
        UCT_COST_SETTING(prefix "BW", "auto",                                                      \
                         "Assumed bandwidth from 8K to 512K. The next three follow it.",           \
                         BANDWIDTH, type, bandwidths[UCT_TIER_HOT]),                               \
        UCT_COST_SETTING(prefix "SMALL_BW", "auto", "The same for the first 8K of a message.",     \
                         BANDWIDTH, type, bandwidths[UCT_TIER_SMALL]),                             \
        UCT_COST_SETTING(prefix "CACHE_BW", "auto", "The same from 512K to 2M.", BANDWIDTH, type,  \
                         bandwidths[UCT_TIER_CACHE]),                                              \
        UCT_COST_SETTING(prefix "MEMORY_BW", "auto", "The same beyond 2M.", BANDWIDTH, type,       \
                         bandwidths[UCT_TIER_MEMORY])

/* Fills in what is not set, and keeps the rest finite. */
static inline uct_costs_t uct_costs_or(const uct_costs_t *set, uct_costs_t costs)
{
    double hot = set->bandwidths[UCT_TIER_HOT];
    double scale = hot > 0 ? hot / costs.bandwidths[UCT_TIER_HOT] : 1;

    costs.overhead = set->overhead > 0 ? ucs_min(set->overhead, 1.0) : costs.overhead;
    costs.latency = set->latency > 0 ? ucs_min(set->latency, 1.0) : costs.latency;
    for (unsigned i = 0; i < UCT_TIER_COUNT; i++) {
        double given = set->bandwidths[i];
        costs.bandwidths[i] = ucs_min(given > 0 ? given : costs.bandwidths[i] * scale, 1e15);
    }
    return costs;
}

#endif

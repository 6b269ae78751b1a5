/*
 * What the transports whose work a CPU does are assumed to cost. ucp chooses protocols from these
 * figures, and ucx_info --calibrate measures them on a host and writes them as settings.
 */
#ifndef UCT_COSTS_H
#define UCT_COSTS_H

#include <uct/ext.h>

#include <ucs/arch/cpu.h>

/* In settings, 0 or less stands for the default, as does a curve with no point. */
typedef struct {
    double overhead;
    double latency;
    double bandwidth;
    ucs_curve_t times; /* of moving the data once; with a bandwidth, only their shape counts */
} uct_costs_t;

/*
 * The defaults, from virtual machines with an AMD Milan and an Intel Ice Lake. On the Milan, the
 * ring's figures lie between those within a group of cores and those across two. Intel's call of
 * cma lies between Ice Lake's 1 us and the 2.5 us of a Skylake whose kernel isolates page tables.
 */
static inline const uct_costs_t *uct_shm_costs(void)
{
    static const uct_costs_t costs[] = {
        {45e-9, 95e-9, 0, {3, {{512 << 10, 52.5e-6}, {2 << 20, 227e-6}, {16 << 20, 2.67e-3}}}},
        {55e-9, 160e-9, 0, {3, {{512 << 10, 40.3e-6}, {2 << 20, 171e-6}, {16 << 20, 3.11e-3}}}}};

    return &costs[ucs_cpu_has_core_groups()];
}

static inline const uct_costs_t *uct_cma_costs(void)
{
    static const uct_costs_t costs[] = {
        {1.6e-6, 0, 0, {3, {{512 << 10, 37.4e-6}, {2 << 20, 239e-6}, {16 << 20, 4.69e-3}}}},
        {3.3e-6, 0, 0, {3, {{512 << 10, 55.1e-6}, {2 << 20, 240e-6}, {16 << 20, 4.43e-3}}}}};

    return &costs[ucs_cpu_has_core_groups()];
}

static inline const uct_costs_t *uct_tcp_costs(void)
{
    static const uct_costs_t costs = {
        1.6e-6,
        0.8e-6,
        0,
        {4, {{8 << 10, 3e-6}, {512 << 10, 72e-6}, {2 << 20, 386e-6}, {16 << 20, 4.35e-3}}}};

    return &costs;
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
        UCT_COST_SETTING(prefix "COPY_TIMES", "auto",                                              \
                         "Assumed time to move the data once, by size, such as 8K:1us,1M:90us.",   \
                         CURVE, type, times),                                                      \
        UCT_COST_SETTING(prefix "BW", "auto",                                                      \
                         "Assumed bandwidth for 512K. It scales the times of all sizes.",          \
                         BANDWIDTH, type, bandwidth)

/* Fills in what is not set, and keeps the rest finite. */
static inline uct_costs_t uct_costs_or(const uct_costs_t *set, const uct_costs_t *defaults)
{
    uct_costs_t costs = {set->overhead > 0 ? ucs_min(set->overhead, 1.0) : defaults->overhead,
                         set->latency > 0 ? ucs_min(set->latency, 1.0) : defaults->latency,
                         set->bandwidth, set->times.count > 0 ? set->times : defaults->times};

    if (costs.bandwidth <= 0) {
        costs.bandwidth = ucs_max(uct_costs_nominal_bandwidth(&costs.times), 1.0);
    }
    costs.bandwidth = ucs_min(costs.bandwidth, 1e15);
    return costs;
}

#endif

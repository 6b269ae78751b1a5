/*
 * The assumed costs of the transports in which a CPU moves the data, and the settings that override
 * them. ucp chooses protocols from these costs. ucx_info --calibrate measures them on a host and
 * prints them as settings. The defaults are in shm/shm_tuning.c and tcp/tcp_device.c.
 */
#pragma once

#include <uct/ext.h>

/* In settings, a value of 0 or less stands for the default, and so does a curve with no points. */
typedef struct {
    double overhead;
    double latency;
    double bandwidth;
    ucs_curve_t times; /* to move the data once; a bandwidth, if set, scales this curve */
} uct_costs_t;

#define UCT_COST_SETTING(name, auto_text, doc, kind, type, field)                                  \
    {                                                                                              \
        name, auto_text, doc, UCS_SETTING_##kind, offsetof(type, costs.field), NULL                \
    }

/* Rows for a table of settings whose struct has a uct_costs_t named costs. */
#define UCT_COST_SETTINGS(prefix, type)                                                            \
    UCT_COST_SETTING(prefix "OVERHEAD", "0",                                                       \
                     "Assumed CPU time for a call. 0 is the built-in value.", TIME, type,          \
                     overhead),                                                                    \
        UCT_COST_SETTING(prefix "LATENCY", "0",                                                    \
                         "Assumed one-way latency. 0 is the built-in value.", TIME, type,          \
                         latency),                                                                 \
        UCT_COST_SETTING(prefix "COPY_TIMES", "auto",                                              \
                         "Assumed time to move the data once, by size, such as 8K:1us,1M:90us.",   \
                         CURVE, type, times),                                                      \
        UCT_COST_SETTING(prefix "BW", "auto",                                                      \
                         "Assumed bandwidth for 512K. It scales the times of all sizes.",          \
                         BANDWIDTH, type, bandwidth)

/* Returns the costs that are set, limited to finite values, and the defaults for the others. */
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

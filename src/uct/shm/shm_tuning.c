/* The choice of tunings and default costs for each make of CPU. See shm_tuning.h. */
#include <uct/shm/shm_tuning.h>

#include <ucs/arch/cpu.h>
#include <ucs/config/global_opts.h>

/* A cache line comes from a near core in about 30 ns, and from a far one in over 100 ns. */
#define UCT_SHM_FAR_NS 70

/*
 * Measured on a virtual machine with an Intel Ice Lake. The overhead of a cma system call lies
 * between the 1 us of Ice Lake and the 2.5 us of a Skylake whose kernel isolates page tables.
 */
static const uct_costs_t uct_shm_generic_costs = {
    45e-9, 95e-9, 0, {3, {{512 << 10, 52.5e-6}, {2 << 20, 227e-6}, {16 << 20, 2.67e-3}}}};
static const uct_costs_t uct_cma_generic_costs = {
    1.6e-6, 0, 0, {3, {{512 << 10, 37.4e-6}, {2 << 20, 239e-6}, {16 << 20, 4.69e-3}}}};

/* Measured on a virtual machine with an AMD Milan. The shm costs lie between near and far. */
static const uct_costs_t uct_shm_zen_costs = {
    55e-9, 160e-9, 0, {3, {{512 << 10, 40.3e-6}, {2 << 20, 171e-6}, {16 << 20, 3.11e-3}}}};
static const uct_costs_t uct_cma_zen_costs = {
    3.3e-6, 0, 0, {3, {{512 << 10, 55.1e-6}, {2 << 20, 240e-6}, {16 << 20, 4.43e-3}}}};

/* Never returns UCS_CPU_TUNING_AUTO. */
static ucs_cpu_tuning_t uct_shm_cpu_make(void)
{
    if (ucs_global_opts.cpu_tuning != UCS_CPU_TUNING_AUTO) {
        return (ucs_cpu_tuning_t)ucs_global_opts.cpu_tuning;
    }
#if defined(__x86_64__)
    if (__builtin_cpu_is("amd")) {
        return __builtin_cpu_supports("avx512f") ? UCS_CPU_TUNING_ZEN4 : UCS_CPU_TUNING_ZEN3;
    }
#endif
    return UCS_CPU_TUNING_GENERIC;
}

uct_shm_tuning_t uct_shm_tuning(void)
{
    const ucs_cpu_tuning_t make = uct_shm_cpu_make();

    if (make == UCS_CPU_TUNING_GENERIC) {
        return (uct_shm_tuning_t){.prefetches_when_idle = true,
                                  .shm_costs = &uct_shm_generic_costs,
                                  .cma_costs = &uct_cma_generic_costs};
    }
    return (uct_shm_tuning_t){.measures_distance = true,
                              .far_ns = UCT_SHM_FAR_NS,
                              .widens_home = true,
                              .gap_lines = 16,
                              .copies_by_vectors = make == UCS_CPU_TUNING_ZEN3,
                              .shm_costs = &uct_shm_zen_costs,
                              .cma_costs = &uct_cma_zen_costs};
}

/* A set of CPUs, laid out as glibc's cpu_set_t but usable without _GNU_SOURCE. */
#ifndef UCS_TYPE_CPU_SET_H
#define UCS_TYPE_CPU_SET_H

#include <stddef.h>
#include <string.h>

typedef unsigned long ucs_cpu_mask_t;

#define UCS_CPU_SETSIZE 1024
#define UCS_NCPUBITS    (8 * sizeof(ucs_cpu_mask_t))

typedef struct {
    ucs_cpu_mask_t ucs_bits[UCS_CPU_SETSIZE / UCS_NCPUBITS];
} ucs_cpu_set_t;

/* A CPU beyond the size of the set is never a member. */
static inline int ucs_cpu_is_set(int cpu, const ucs_cpu_set_t *set)
{
    size_t index = (size_t)cpu;

    return index < UCS_CPU_SETSIZE &&
           (set->ucs_bits[index / UCS_NCPUBITS] >> (index % UCS_NCPUBITS) & 1);
}

/* Adds a CPU to the set, or takes it out. */
static inline void ucs_cpu_set_assign(ucs_cpu_set_t *set, size_t cpu, int member)
{
    if (cpu < UCS_CPU_SETSIZE && ucs_cpu_is_set((int)cpu, set) != member) {
        set->ucs_bits[cpu / UCS_NCPUBITS] ^= 1ul << (cpu % UCS_NCPUBITS);
    }
}

#define UCS_CPU_ZERO(set)     ((void)memset(set, 0, sizeof(ucs_cpu_set_t)))
#define UCS_CPU_SET(cpu, set) ucs_cpu_set_assign(set, cpu, 1)
#define UCS_CPU_CLR(cpu, set) ucs_cpu_set_assign(set, cpu, 0)

#endif

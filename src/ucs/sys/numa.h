/*
 * Memory placement and CPU masks, through libnuma. In a build without libnuma, these calls change
 * nothing. Any thread may make them.
 */
#pragma once

#include <ucs/sys/compiler.h>
#include <ucs/type/cpu_set.h>

BEGIN_C_DECLS

/*
 * Makes the pages that the calling thread touches first come from `node`, while that node has free
 * memory. Returns false, and changes nothing, if the node is negative or the user has set a memory
 * policy. After true, the caller must call ucs_numa_reset_policy().
 */
bool ucs_numa_prefer_node(long node);
void ucs_numa_reset_policy(void);

/* Reads the CPUs that are local to a PCI device in sysfs. A failure leaves `cpus` as it was. */
void ucs_numa_read_local_cpus(const char *pci_path, ucs_cpu_set_t *cpus);

END_C_DECLS

/* This file avoids the calls of libnuma that allocate, since they exit when memory runs out. */
#include <ucs/sys/numa.h>

#include <ucs/sys/sys.h>

#ifdef HAVE_LIBNUMA

#include <numa.h>
#include <numaif.h>

/* libnuma exports this function, but its header may not declare it. */
int numa_parse_bitmap(char *line, struct bitmask *mask);

/* The most nodes and CPUs that a Linux kernel can be built for. */
#define UCS_NUMA_MAX_NODES 1024
#define UCS_NUMA_MAX_CPUS  8192

bool ucs_numa_prefer_node(long node)
{
    unsigned long words[UCS_NUMA_MAX_NODES / UCS_NCPUBITS] = {0};
    struct bitmask nodes = {.size = UCS_NUMA_MAX_NODES, .maskp = words};
    int policy = MPOL_DEFAULT;

    if (node < 0 || node >= UCS_NUMA_MAX_NODES || get_mempolicy(&policy, NULL, 0, NULL, 0) != 0 ||
        policy != MPOL_DEFAULT) {
        return false;
    }
    numa_bitmask_setbit(&nodes, node);
    return set_mempolicy(MPOL_PREFERRED, words, nodes.size + 1) == 0;
}

void ucs_numa_reset_policy(void)
{
    set_mempolicy(MPOL_DEFAULT, NULL, 0);
}

void ucs_numa_read_local_cpus(const char *pci_path, ucs_cpu_set_t *cpus)
{
    unsigned long words[UCS_NUMA_MAX_CPUS / UCS_NCPUBITS] = {0};
    struct bitmask mask = {.size = UCS_NUMA_MAX_CPUS, .maskp = words};
    char text[4096];

    ssize_t length = ucs_sys_read_file(text, sizeof(text) - 1, "%s/local_cpus", pci_path);
    if (length <= 0) {
        return;
    }
    memcpy(text + length, "\n", 2); /* libnuma needs the newline, which the read has dropped */
    if (numa_parse_bitmap(text, &mask) == 0) {
        memcpy(cpus->ucs_bits, words, sizeof(cpus->ucs_bits));
    }
}

#else

bool ucs_numa_prefer_node(long node)
{
    return false;
}

void ucs_numa_reset_policy(void)
{
}

void ucs_numa_read_local_cpus(const char *pci_path, ucs_cpu_set_t *cpus)
{
}

#endif

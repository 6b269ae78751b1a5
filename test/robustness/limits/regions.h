/* Regions of the parent's that the peer reaches, and traps in the peer's calls of cma. */
#ifndef TEST_LIMITS_REGIONS_H
#define TEST_LIMITS_REGIONS_H

#include "pair.h"

#include <sys/uio.h>

typedef struct {
    char *base; /* in the parent */
    ucp_mem_h mem;
    ucp_rkey_h key; /* in the peer */
    uint64_t packed[32];
} region_t;

/* With no flags the memory is the program's own. */
region_t map_region(size_t size, unsigned flags);

/* The parent maps one, and the peer unpacks its key. Neither calls progress. */
region_t share_region(size_t size, unsigned flags);

ucs_status_t put_and_flush(const region_t *region, const void *data, size_t size);

/* In death.c. The peer's next write nudges, and is then "slow", "stopped" or killed. */
extern bool is_trapped;

/* In the parent: lets that writer go on, and waits for its next nudge unless it is dead. */
void release_trapped_writer(void);

/* In death.c. If set, it runs before each read, and may fail that by returning an errno. */
extern int (*before_cma_read)(const struct iovec *remote);

#endif

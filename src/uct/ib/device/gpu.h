/* Registration of a GPU's memory with an RDMA device (GPUDirect RDMA). Any thread may call. */
#pragma once

#include <uct/ib/device/md.h>

/* These two are the operations `reaches` and `mem_reg_device` of uct_md_ops_t. */
bool uct_ib_gpu_is_reachable(uct_md_h md, const uct_accel_t *accel);
ucs_status_t uct_ib_gpu_register(uct_md_h md, const uct_accel_t *accel, void *address,
                                 size_t length, unsigned flags, uct_mem_h *memh_p);

/* Such a memory handle is a ucs_region_t too, but of no ucs_regcache_t. */
static inline bool uct_ib_memh_is_gpu(uct_mem_h memh)
{
    return ((const ucs_region_t *)memh)->cache == NULL;
}

void uct_ib_gpu_deregister(uct_mem_h memh);

/* Drops what is cached for an md that is closing. */
void uct_ib_gpu_cleanup(uct_ib_md_t *md);

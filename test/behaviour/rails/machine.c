/*
 * Preloaded over the model, to make a larger machine of it: two NUMA nodes with all CPUs on the
 * first, and ports that need a global route header and are in three partitions. It prints what each
 * queue pair is told of its path.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

#define REAL(function) ((__typeof__(&(function)))dlvsym(RTLD_NEXT, #function, "IBVERBS_1.1"))

static const uint16_t pkeys[] = {0x0005, 0x8006, 0x8007};

int numa_max_node(void);
int numa_node_of_cpu(int cpu);
int numa_distance(int from, int to);

int numa_max_node(void)
{
    return 1;
}

int numa_node_of_cpu(int cpu)
{
    return 0;
}

int numa_distance(int from, int to)
{
    return from == to ? 10 : 21;
}

static int (*real_query_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *, size_t);

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                      size_t size)
{
    int error = real_query_port(context, port, attr, size);
    attr->flags |= IBV_QPF_GRH_REQUIRED;
    attr->pkey_tbl_len = sizeof(pkeys) / sizeof(pkeys[0]);
    attr->active_mtu = IBV_MTU_2048;
    return error;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (context != NULL) {
        real_query_port = verbs_get_ctx(context)->query_port;
        verbs_get_ctx(context)->query_port = query_port;
    }
    return context;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    *pkey = htobe16(pkeys[index]);
    return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    struct ibv_qp_attr for_model = *attr;

    if (attr_mask & IBV_QP_PKEY_INDEX) {
        printf("queue pair: pkey %#x\n", pkeys[attr->pkey_index]);
        for_model.pkey_index = 0;
    }
    if (attr_mask & IBV_QP_AV) {
        printf("queue pair: sl %d, class %d, mtu %d\n", attr->ah_attr.sl,
               attr->ah_attr.grh.traffic_class, 128 << attr->path_mtu);
    }
    return REAL(ibv_modify_qp)(qp, &for_model, attr_mask);
}

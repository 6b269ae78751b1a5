/*
 * The list of protocols. Each row has these columns:
 *
 * - id: UCP_PROTO_<id>. A rendezvous sends this number, so the order is part of the wire format.
 * - kind: UCP_KIND_<kind>.
 * - estimate: its function in estimate.c; NULL if the rkey or the operation decides, not the size.
 * - steps: its ucp_protocol_t, which only front/features.c refers to.
 *
 * Then come its name for UCX_PROTOS, its name as a get, and a description. The names are UCX's, so
 * that users' settings and scripts carry over. Of two equal estimates, the earlier row wins.
 */
#pragma once

#include <stdbool.h>

/* clang-format off */
#define UCP_PROTOCOLS(ROW) \
    ROW(SHORT, EAGER, ucp_charge_eager, ucp_eager_short, \
        "egr/short", NULL, "eager short") \
    ROW(COPY, EAGER, ucp_charge_eager, ucp_eager_copy, \
        "egr/single/bcopy", NULL, "eager copy-in copy-out") \
    ROW(FRAGMENTS, EAGER, ucp_charge_eager, ucp_eager_copy, \
        "egr/multi/bcopy", NULL, "multi-frag eager copy-in copy-out") \
    ROW(ZCOPY, EAGER, ucp_charge_eager, ucp_eager_zcopy, \
        "egr/multi/zcopy", NULL, "eager zero-copy") \
    ROW(RNDV_MESSAGE, RNDV, ucp_charge_rndv_am, ucp_rndv_am, \
        "rndv/am/bcopy", NULL, "rendezvous by message") \
    ROW(RNDV_GET, RNDV, ucp_charge_rndv_get, ucp_rndv_get, \
        "rndv/get/zcopy", NULL, "rendezvous zero-copy read from remote") \
    ROW(RNDV_PUT, RNDV, ucp_charge_rndv_put, ucp_rndv_put, \
        "rndv/put/zcopy", NULL, "rendezvous zero-copy write to remote") \
    ROW(RNDV_BOTH, RNDV, ucp_charge_rndv_both, ucp_rndv_both, \
        "rndv/both/zcopy", NULL, "rendezvous, both sides copy") \
    ROW(RNDV_GPU, RNDV, ucp_charge_rndv_gpu, ucp_rndv_gpu, \
        "rndv/get/zcopy", NULL, "rendezvous, the GPU reads from remote") \
    ROW(RMA_MESSAGE, RMA, ucp_charge_rma_message, ucp_rma_message, \
        "put/am/bcopy", "get/am/bcopy", "by message") \
    ROW(RMA_SHORT, RMA, ucp_charge_rma, ucp_rma_device, \
        "put/offload/short", "get/short", "one-sided short") \
    ROW(RMA_COPY, RMA, ucp_charge_rma, ucp_rma_device, \
        "put/offload/bcopy", "get/bcopy", "one-sided copy") \
    ROW(RMA_ZCOPY, RMA, ucp_charge_rma, ucp_rma_device, \
        "put/offload/zcopy", "get/zcopy", "one-sided zero-copy") \
    ROW(RMA_GPU, RMA, ucp_charge_rma_gpu, ucp_rma_by_gpu, \
        "put/offload/zcopy", "get/zcopy", "copied by the GPU") \
    ROW(RMA_PARTS, RMA, NULL, ucp_rma_parts, \
        "put/am/bcopy", "get/am/bcopy", "by messages on several rails") \
    ROW(RMA_KERNEL, RMA, NULL, ucp_rma_kernel, \
        "put/offload/zcopy", "get/zcopy", "copied by the kernel") \
    ROW(RMA_MAPPED, RMA, NULL, ucp_rma_mapped, \
        "put/mapped", "get/mapped", "loads and stores of mapped memory") \
    ROW(RMA_ATOMIC, RMA, NULL, ucp_rma_nic_atomic, \
        "amo/offload", NULL, "atomic by the target's NIC")
/* clang-format on */

#define UCP_PROTO_ID(id, ...) UCP_PROTO_##id,

typedef enum {
    UCP_PROTO_NONE,
    UCP_PROTOCOLS(UCP_PROTO_ID) UCP_PROTO_COUNT
} ucp_proto_t;

typedef enum {
    UCP_KIND_NONE,
    UCP_KIND_EAGER,
    UCP_KIND_RNDV,
    UCP_KIND_RMA
} ucp_proto_kind_t;

#define UCP_PROTO_KIND(id, kind, ...) UCP_KIND_##kind,

static inline ucp_proto_kind_t ucp_proto_kind(ucp_proto_t proto)
{
    static const ucp_proto_kind_t kinds[] = {UCP_KIND_NONE, UCP_PROTOCOLS(UCP_PROTO_KIND)};
    return kinds[proto];
}

static inline bool ucp_proto_is_rndv(ucp_proto_t proto)
{
    return ucp_proto_kind(proto) == UCP_KIND_RNDV;
}

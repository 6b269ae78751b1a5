/*
 * Programs rely on the sizes that UCX sends eagerly: two ranks both wait for a send before they
 * receive, or a handler of active messages never looks for a rendezvous. So these sizes are eager
 * here too, whatever the estimates say, unless UCX_RNDV_THRESH is set. Each is a little above the
 * threshold that UCX_PROTO_INFO shows for UCX 1.22, which is given in brackets.
 */
#pragma once

#define UCP_EAGER_BESIDE_CMA 8257UL         /* also to oneself [6,031] */
#define UCP_EAGER_ON_RDMA    (48 * 1024UL)  /* [43,957] */
#define UCP_EAGER_ON_TCP     (320 * 1024UL) /* [282,970] */
#define UCP_EAGER_IF_COPIED  (640 * 1024UL) /* shm alone, or a scattered buffer [580,081] */

/*
 * Where the GPU can copy straight between the two buffers, UCX sends only empty messages eagerly,
 * except on tcp or with FAST_CMPL. Device data that must be staged has UCP_EAGER_IF_COPIED
 * [372,935].
 */
#define UCP_EAGER_GPU             1UL           /* [1] */
#define UCP_EAGER_GPU_FAST        8257UL        /* [8,247] */
#define UCP_EAGER_GPU_ON_TCP      1536UL        /* [1,289] */
#define UCP_EAGER_GPU_FAST_ON_TCP (24 * 1024UL) /* [23,033] */

/* With gdrcopy, UCX's CPUs copy small device buffers. Its size has not been seen: this is a guess.
 */
#define UCP_EAGER_GPU_BY_CPU 8257UL

/*
 * The same holds where a NIC reaches device memory. Up to UCP_EAGER_ON_RDMA, which covers a UCX
 * that cannot register the memory, a send then needs no receive.
 */
#define UCP_EAGER_GPU_ON_RDMA 8257UL

/*
 * On RDMA, a process whose part of the link has less than this bandwidth sends much more eagerly:
 * what it can send in this time, but at least this size [1,410,519 at 50 Gb/s; 352,630].
 */
#define UCP_EAGER_SLOW_BANDWIDTH 11e9
#define UCP_EAGER_SLOW_SECONDS   300e-6
#define UCP_EAGER_SLOW_LEAST     (384 * 1024UL)

/* Puts and gets that the kernel copies between two processes of one host. */
#ifndef UCP_KERNEL_H
#define UCP_KERNEL_H

#include <ucp/rma/rma.h>

/* For a request at the head of its queue: whether it takes this path. If so, sets bulk.lanes. */
bool ucp_kernel_choose(ucp_request_t *request);

/* Does the whole put or get, or notes its error. Returns false if it must go as a message. */
bool ucp_kernel_copy(ucp_request_t *request);

/* The same for one that has just been aimed, if this is its protocol and it need not wait. */
bool ucp_kernel_try_at_once(ucp_request_t *request);

#endif

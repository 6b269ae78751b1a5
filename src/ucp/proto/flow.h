/*
 * Flow control for what may arrive before it is wanted: tagged messages, and the data of streams.
 *
 * Both ends of a connection add up the cost of the messages on it. The receiver advertises a
 * window, as TCP does: the total at which the sender must stop. The window is wide and is renewed
 * unasked, so a sender normally never waits for it, however many peers the receiver has.
 *
 * The receiver closes a window when it has to keep a sender's messages, in two cases:
 *
 * - It keeps more than UCX_UNEXPECTED_BUDGET, and its program is working through that backlog. The
 *   window opens again as messages are taken, so the sender goes at the program's pace. If the
 *   program stops taking them, it is waiting for something else, which may be behind the paused
 *   sends. All windows then open, and the backlog grows. The program may also wait without calling
 *   us at all, so such a pause lapses at the sender unless the receiver keeps repeating it.
 * - It keeps more than UCX_UNEXPECTED_LIMIT. Only taking messages ends that.
 *
 * A paused send waits at the head of its endpoint's queue, so nothing changes its order.
 */
#pragma once

#include <ucp/proto/desc.h>

/* What a message costs beside its bytes: its descriptor, and its place in the matcher. */
#define UCP_FLOW_OVERHEAD 80

/* A WINDOW message has a window's end, or one of these: stop until the next, or pause for a
 * time. */
#define UCP_FLOW_STOP  0
#define UCP_FLOW_PAUSE 1

#define UCP_FLOW_PAUSE_NS (500 * UCS_NSEC_PER_MSEC)

/*
 * Flow control of one connection, in both directions. An "end" is a total of the costs of messages.
 * The endpoint's own `credit` and `allowance` are the parts that the fast paths count down.
 */
typedef struct {
    ucp_ep_h ep;
    uint64_t credit_end; /* what we will have sent when the credit is gone */
    uint64_t window_end; /* as the peer last advertised it */
    uint64_t resume_ns;  /* when the peer's pause lapses, or 0 */

    uint64_t allowance_end;      /* what we will have received when the allowance is gone */
    uint64_t granted_end;        /* of the last open window that we advertised */
    size_t excess;               /* what the peer has added to our backlog beyond the budget */
    bool is_stopped;             /* we have closed its window, because we are over the limit */
    ucs_list_link_t paused_link; /* linked to itself unless we have paused the peer */
} ucp_flow_t;

/* The memory for messages that no receive has matched. Sizes are in bytes. */
typedef struct {
    size_t kept;
    size_t index_bytes; /* of the matcher's indexes */
    size_t size;        /* UCX_UNEXPECTED_BUDGET */
    size_t limit;       /* UCX_UNEXPECTED_LIMIT */
    size_t window;      /* what each sender is given */

    /* A message's age is how many slices of the budget have been kept after it. */
    size_t slice;
    size_t slice_used;
    uint16_t slices; /* wraps */

    bool has_warned;
    bool is_draining;       /* the program is taking messages from the backlog */
    uint64_t deadline_ns;   /* when it must have taken the next; 0 until progress sets it */
    uint64_t repeat_ns;     /* when paused senders are next told that the pause goes on */
    size_t taken;           /* from the backlog, and not yet used to let a sender resume */
    ucs_list_link_t paused; /* of ucp_flow_t, in the order of pausing */

    ucs_pool_t small_descs;
    ucs_list_link_t user_descs; /* received, and in the user's hands */
} ucp_budget_t;

extern const ucp_feature_t ucp_flow_feature;

/* Returns NULL until the connection has had a tagged or stream message. */
UCS_INLINE ucp_flow_t *ucp_flow(const ucp_ep_t *ep)
{
    return ep->states[UCP_SLOT_FLOW];
}

UCS_INLINE ucp_budget_t *ucp_budget(ucp_worker_h worker)
{
    return worker->states[UCP_SLOT_FLOW];
}

/* credit.c: the sender. */

/* Makes the endpoint's state at the first call. Logs and returns NULL when memory has run out. */
ucp_flow_t *ucp_flow_get(ucp_ep_h ep);

/*
 * Counts a message against the window, which it may overrun if it starts inside. Returns
 * UCS_ERR_NO_RESOURCE if the window is closed.
 */
ucs_status_t ucp_flow_spend(ucp_request_t *request, size_t cost);
void ucp_flow_refund(ucp_ep_h ep, size_t cost);

void ucp_flow_on_window(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

/* budget.c: the receiver. */

bool ucp_flow_admit_and_renew(ucp_ep_h ep, size_t length); /* the slow path of ucp_flow_admit() */

/* Counts a small message that has arrived, unless it is time to renew the sender's window. */
UCS_INLINE bool ucp_flow_try_admit(ucp_ep_h ep, uint32_t length)
{
    size_t allowance;

    if (ucs_unlikely(__builtin_sub_overflow(ep->allowance, (size_t)length + UCP_FLOW_OVERHEAD,
                                            &allowance))) {
        return false;
    }
    ep->allowance = allowance;
    return true;
}

/* Counts any message that has arrived. On false the endpoint has failed. */
UCS_INLINE bool ucp_flow_admit(ucp_ep_h ep, size_t length)
{
    return (length <= UINT32_MAX && ucp_flow_try_admit(ep, length)) ||
           ucp_flow_admit_and_renew(ep, length);
}

/* Counts a descriptor against the budget until it is freed, and may pause its sender. */
void ucp_budget_keep(ucp_ep_h ep, ucp_recv_desc_t *desc);
void ucp_budget_release(ucp_worker_h worker, const ucp_recv_desc_t *desc);

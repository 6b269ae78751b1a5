/* A message, or the RTS of one, that is kept until the user wants it. */
#pragma once

#include <ucp/channel/channel.h>

/* Descriptors of up to this size, with their data, come from the worker's pool. That never shrinks,
 * so it serves only while the worker keeps little. */
#define UCP_SMALL_DESC_SIZE   128
#define UCP_SMALL_DESCS_UP_TO (128 * 1024UL)

enum {
    UCP_DESC_POOLED = UCS_BIT(0),
    UCP_DESC_RTS = UCS_BIT(1),        /* the data is a ucp_wire_rts_t and what came behind it */
    UCP_DESC_IN_HANDLER = UCS_BIT(2), /* an active message's, whose handler has not returned */
    UCP_DESC_BUDGETED = UCS_BIT(3),   /* counts in the worker's budget */
    UCP_DESC_CONSUMED = UCS_BIT(4), /* received or released inside that handler, or while filling */
    UCP_DESC_FILLING = UCS_BIT(5),  /* a tagged message whose data is being fetched */
    UCP_DESC_LOST = UCS_BIT(6)      /* a tagged message whose data could not be fetched */
};

typedef struct ucp_recv_desc {
    union {
        ucs_list_link_t link;
        uint32_t slot;               /* while it is among the unexpected tagged messages */
        struct ucp_request *receive; /* that has matched it while it is filling */
    };
    ucp_ep_h ep;   /* where it came from, if that matters; else NULL */
    size_t length; /* of the user's data */
    union {
        ucp_tag_t tag;
        ucp_wire_am_t am;
        size_t consumed; /* of a stream's */
    };
    uint16_t flags;
    uint16_t slice;   /* the budget's count of slices when it arrived */
    uint32_t padding; /* between the start of the allocation and this struct */
    _Alignas(16) char data[];
} ucp_recv_desc_t;

_Static_assert(sizeof(ucp_recv_desc_t) == 48, "with 8 bytes of data it takes 64 from malloc");

/* Makes a descriptor with room for `size` aligned bytes, and with a reference to the endpoint. When
 * memory has run out, fails the endpoint and returns NULL. */
ucp_recv_desc_t *ucp_desc_alloc(ucp_ep_h ep, size_t size, size_t alignment);

/* Drops the descriptor's reference to its endpoint, if it has one. */
void ucp_desc_unref_ep(ucp_recv_desc_t *desc);

/* Frees a descriptor that is on no list. */
void ucp_desc_free(ucp_worker_h worker, ucp_recv_desc_t *desc);

/* Fills the descriptor with its message's data, then calls back with the descriptor as user data.
 * The payload is the start of that data, or the tail of the RTS if `rts` is not NULL. */
void ucp_desc_fill(ucp_recv_desc_t *desc, const ucp_wire_rts_t *rts, ucp_payload_t payload,
                   ucp_send_nbx_callback_t done);

UCS_INLINE ucp_recv_desc_t *ucp_desc_of(void *data)
{
    return (ucp_recv_desc_t *)data - 1;
}

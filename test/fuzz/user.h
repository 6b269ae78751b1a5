/*
 * A program that uses ucp properly, while input plays its peer. Each buffer is lent for one
 * operation and poisoned before and after, sources are read-only, and completions are counted.
 */
#ifndef FUZZ_USER_H
#define FUZZ_USER_H

#include "fuzz.h"

#include <ucp/api/ucp.h>

/* The user's two regions, which get the first two ids. Only gets may touch the second. */
#define OPEN_REGION     (PEER_MEMORY + 0x100000)
#define READABLE_REGION (PEER_MEMORY + 0x200000)
#define REGION_SIZE     (64 * 1024UL)

/* Settings of both sides. */
enum {
    VARIANT_SCHEME = 3, /* the bits of an index into UCX_RNDV_SCHEME's values */
    VARIANT_NO_BUDGET = UCS_BIT(2),
    VARIANT_FAILOVER = UCS_BIT(3),
    VARIANT_COUNT = UCS_BIT(4)
};

typedef enum {
    OP_TAG_RECV,
    OP_TAG_SEND,
    OP_TAG_SEND_SYNC,
    OP_TAG_PROBE,
    OP_AM_SEND,
    OP_STREAM_RECV,
    OP_STREAM_SEND,
    OP_PUT,
    OP_PUT_SIGNAL,
    OP_GET,
    OP_FETCH_ADD,
    OP_FLUSH,
    OP_FENCE,
    OP_CANCEL, /* the operation whose number is the argument */
    OP_UNMAP,
    OP_CLOSE,
    OP_COUNT
} op_kind_t;

typedef enum {
    LAYOUT_CONTIGUOUS,
    LAYOUT_IOV,
    LAYOUT_GENERIC,
    LAYOUT_COUNT
} layout_t;

/* The user's handlers of active messages. */
enum {
    AM_TAKEN,
    AM_KEPT, /* until the end */
    AM_LEGACY,
    AM_COUNT
};

typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep; /* or NULL */
    ucp_address_t *address;
    size_t address_length;
} side_t;

extern struct scene {
    side_t user, peer;
    unsigned variant;
    ucp_mem_h peer_region; /* all of PEER_MEMORY */
    ucp_rkey_h rkey;       /* for the user's one-sided operations, or NULL */
    uint64_t remote_address;
} scene;

/* Makes two new workers. A process has one list of transports. */
void scene_begin(const char *transports, unsigned variant);

/* Ends all that is under way, and checks that every request has completed once. */
void scene_end(void);

ucs_status_t side_connect(side_t *side, const void *address);

/* Progress that does not wait for the async thread to notice a socket. */
unsigned side_progress(const side_t *side);

/* Until neither worker has anything to do, or for a while. */
void scene_settle(void);

/* Odd arguments make a tag of 1, and even ones a tag of 0; with 2 added, a receive takes any. */
void user_post(op_kind_t kind, layout_t layout, size_t size, unsigned argument);

#endif

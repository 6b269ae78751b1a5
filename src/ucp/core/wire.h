/*
 * Everything that ucp says to a peer. Fields are in host order, since both supported architectures
 * are little-endian; the version in an address covers all of this file.
 *
 * A message is a head, then for some kinds an extra part padded to 8 bytes, then data. Data whose
 * head gives its length may go on in UCP_WIRE_BODY messages; only single messages come in between.
 * A request or a region is named by an id from a ucs_idtable_t, never by a pointer.
 */
#ifndef UCP_WIRE_H
#define UCP_WIRE_H

#include <ucp/proto/model.h>

#include <uct/base/iface.h>

#define UCP_WIRE_VERSION 2

typedef enum {
    UCP_WIRE_HELLO,    /* hello, sender's address: the first message of whoever opens the lane */
    UCP_WIRE_BYE,      /* whether by force: the sender has closed, and awaits nothing more */
    UCP_WIRE_TAG,      /* tag, data */
    UCP_WIRE_TAG_LONG, /* tag, length, data */
    UCP_WIRE_TAG_RTS,  /* tag, rts, data if the scheme is INLINE */
    UCP_WIRE_AM,       /* am, user's header, data */
    UCP_WIRE_AM_LONG,  /* am, length, user's header, data */
    UCP_WIRE_AM_RTS,   /* am, rts, user's header */
    UCP_WIRE_STREAM,   /* length, data */
    UCP_WIRE_RTR,      /* rtr: the receiver of a rendezvous asks the sender to move data */
    UCP_WIRE_PUT,      /* access, data; answered by DONE if it names a request, or is refused */
    UCP_WIRE_GET,      /* access; answered by DATA, or DONE with an error */
    UCP_WIRE_ATOMIC,   /* atomic; answered in the same way if it names a request */
    UCP_WIRE_FLUSH,    /* request id; answered by DONE */
    UCP_WIRE_DATA,     /* data head, data: what a request has asked for */
    UCP_WIRE_PART,     /* part, data: one rail's share of that; answered by DONE */
    UCP_WIRE_DONE,     /* done */
    UCP_WIRE_SIGNAL,   /* signal, data: a put, and then an update of a word */
    UCP_WIRE_RECORD,   /* record, any other message: see failover.h */
    UCP_WIRE_CANCEL,   /* request id of an RTS; answered by DONE unless that has been matched */
    UCP_WIRE_WINDOW,   /* one word: the total cost at which to stop sending; see flow.h */
    UCP_WIRE_TAG_BUFFERED_RTS, /* tag, rts: if no receive is posted, the data is fetched and kept */
    UCP_WIRE_BODY = UCT_AM_ID_BODY
} ucp_wire_id_t;

/* Endpoint keys. An ordered lane uses the key itself, and every other lane the next number. */
#define UCP_WIRE_KEY_STEP     2
#define UCP_WIRE_KEY_SIDE     1
#define UCP_WIRE_KEY_SOCKADDR UCS_BIT(63) /* drawn at random, not counted */

static inline bool ucp_wire_is_side_lane(const uct_base_ep_t *lane)
{
    return uct_base_ep_key(lane) & UCP_WIRE_KEY_SIDE;
}

typedef struct {
    uint64_t key;
    uint32_t resource;    /* the sender's, which this lane leaves from */
    uint16_t has_records; /* see failover.h */
    uint16_t handles_errors;
} ucp_wire_hello_t;

typedef struct {
    uint16_t id;
    uint16_t wants_reply;
    uint32_t header_length;
} ucp_wire_am_t;

/* How the data of a rendezvous moves. */
typedef enum {
    UCP_RNDV_INLINE,  /* it is in the RTS, which is there for the acknowledgement */
    UCP_RNDV_MESSAGE, /* RTR, DATA */
    UCP_RNDV_PARTS,   /* in an RTR: the same, or a PART on each rail */
    UCP_RNDV_GET,     /* the receiver reads; DONE */
    UCP_RNDV_PUT,     /* RTR; the sender writes; DONE */
    UCP_RNDV_BOTH     /* RTR; both copy chunks; DONE from the sender if it took any; DONE */
} ucp_rndv_scheme_t;

/* A buffer that the peer may reach by puts and gets, over so many rails. */
typedef struct {
    uint64_t address;
    union {
        uint32_t keys[UCP_MAX_RAILS];
        uint32_t round; /* in an RTR for BOTH: which transfer the shared word now counts */
    };
    uint8_t resources[UCP_MAX_RAILS]; /* the owner's */
    uint8_t rail_count;
    uint8_t scheme; /* ucp_rndv_scheme_t */
    uint16_t run;   /* see adapt.h: the eager sends that an RTR grants, or that an RTS follows */
} ucp_wire_buffer_t;

/* Ready to send. */
typedef struct {
    uint64_t request;
    uint64_t length;
    ucp_wire_buffer_t buffer;
} ucp_wire_rts_t;

/* Ready to receive, all of it. */
typedef struct {
    uint64_t request; /* the sender's */
    uint64_t reply_to;
    ucp_wire_buffer_t buffer;
} ucp_wire_rtr_t;

typedef struct {
    uint64_t region;
    uint64_t address;
    uint64_t length;
    uint64_t request; /* 0 where no answer is wanted */
} ucp_wire_access_t;

typedef struct {
    ucp_wire_access_t access;
    uint64_t op; /* uct_atomic_op_t */
    uint64_t value;
    uint64_t compare;
} ucp_wire_atomic_t;

/* In the low bits of a signal's address. Without the first, it adds. */
#define UCP_WIRE_SIGNAL_SET    UCS_BIT(0)
#define UCP_WIRE_SIGNAL_STRONG UCS_BIT(1)
#define UCP_WIRE_SIGNAL_BITS   (sizeof(uint64_t) - 1)

typedef struct {
    ucp_wire_access_t access; /* of the data, which may be empty */
    uint64_t region;
    uint64_t address;
    uint64_t value;
} ucp_wire_signal_t;

/* In the length of the answer to a get: the data counts only if the DONE behind it says so. */
#define UCP_WIRE_DATA_LENT UCS_BIT(63)

typedef struct {
    uint64_t request;
    uint64_t length;
} ucp_wire_data_t;

typedef struct {
    ucp_wire_data_t data;
    uint64_t offset;
    uint64_t reply_to;
} ucp_wire_part_t;

typedef struct {
    uint32_t number;
    uint32_t received; /* how many records its sender has had */
    uint64_t id;       /* of the message inside; UCP_WIRE_RECORD if there is none, and no number */
} ucp_wire_record_t;

typedef struct {
    uint64_t request; /* 0: an operation that wanted no answer was refused */
    int64_t status;
} ucp_wire_done_t;

/* A tag or an active message's head, and what follows it in the other two forms. */
typedef struct {
    union {
        uint64_t tag;
        ucp_wire_am_t am;
    };
    union {
        uint64_t length;
        ucp_wire_rts_t rts;
    };
} ucp_wire_message_t;

#define UCP_WIRE_SINGLE_SIZE sizeof(uint64_t)
#define UCP_WIRE_LONG_SIZE   (2 * sizeof(uint64_t))
#define UCP_WIRE_RTS_SIZE    sizeof(ucp_wire_message_t)

typedef union {
    uint64_t word;
    ucp_wire_hello_t hello;
    ucp_wire_message_t message;
    ucp_wire_rtr_t rtr;
    ucp_wire_access_t access;
    ucp_wire_atomic_t atomic;
    ucp_wire_signal_t signal;
    ucp_wire_data_t data;
    ucp_wire_part_t part;
    ucp_wire_record_t record;
    ucp_wire_done_t done;
} ucp_wire_head_t;

_Static_assert(sizeof(ucp_wire_head_t) == 56, "heads are whole words, with no hidden padding");

/* Starts every address and packed key. They come back without a length, so it checks its own. */
typedef struct __attribute__((packed)) {
    char magic[3];
    uint8_t version;
    uint16_t length; /* of everything */
    uint16_t length_inverted;
    uint32_t checksum; /* of what follows the seal */
} ucp_wire_seal_t;

void ucp_wire_seal(void *blob, const char *magic, size_t length);

/* Returns NULL if the blob is whole and min_length to max_length long, or else what is wrong. */
const char *ucp_wire_check_seal(const void *blob, const char *magic, size_t min_length,
                                size_t max_length);

/* A status that a peer sent, made safe to complete a request with. */
static inline ucs_status_t ucp_wire_status(int64_t status)
{
    bool is_final = status <= UCS_OK && status > UCS_ERR_LAST && status != UCS_ERR_NO_RESOURCE;
    return is_final ? (ucs_status_t)status : UCS_ERR_IO_ERROR;
}

#endif

/*
 * The messages that ucp sends to a peer. Fields are in host order, since both supported
 * architectures are little-endian. The version in a worker address covers all of this file.
 *
 * A message is a head, then for some kinds rkeys and a user's header, each padded to 8 bytes, and
 * then data. Data whose length the head states may continue in UCP_WIRE_BODY messages, and only
 * messages that need no BODY may come in between. A request or a region is named by an id from a
 * ucs_idtable_t, never by a pointer.
 */
#pragma once

#include <uct/ext.h>

typedef enum {
    UCP_WIRE_HELLO,    /* hello, sender's address: the first message of whoever opens the lane */
    UCP_WIRE_BYE,      /* one word, whether by force: the sender has closed its endpoint */
    UCP_WIRE_TAG,      /* tag, data */
    UCP_WIRE_TAG_LONG, /* tag, length, data */
    UCP_WIRE_TAG_RTS,  /* tag, rts, rkeys; or for an eager protocol, tag, rts, data */
    UCP_WIRE_AM,       /* am, user's header, data */
    UCP_WIRE_AM_LONG,  /* am, length, user's header, data */
    UCP_WIRE_AM_RTS,   /* am, rts, rkeys, user's header */
    UCP_WIRE_STREAM,   /* length, data */
    UCP_WIRE_RTR,      /* rtr, rkeys: the receiver of a rendezvous asks the sender to move data */
    UCP_WIRE_PUT,      /* access, data; answered by DONE if it names a request */
    UCP_WIRE_GET,      /* access; answered by DATA, or DONE with an error */
    UCP_WIRE_ATOMIC,   /* atomic; answered in the same way if it names a request */
    UCP_WIRE_FLUSH,    /* request id; answered by DONE */
    UCP_WIRE_DATA,     /* data head, data: what a request has asked for */
    UCP_WIRE_PART,     /* part, data: one rail's stripe of such data; answered by DONE */
    UCP_WIRE_DONE,     /* done */
    UCP_WIRE_SIGNAL,   /* signal, data: a put, and then an update of a word */
    UCP_WIRE_REPLAY,   /* replay, any other message: see channel/replay.c */
    UCP_WIRE_CANCEL,   /* request id of an RTS; answered by DONE unless that has been matched */
    UCP_WIRE_WINDOW,   /* one word: the limit of the credit; see proto/flow.h */
    UCP_WIRE_TAG_BUFFERED_RTS, /* as TAG_RTS, but the data is fetched even with no receive posted */
    UCP_WIRE_REFUSED, /* status: a put, atomic or signal that named no request has failed */
    UCP_WIRE_ABORT, /* done: no DATA will come; for request 0, no more of the body that has begun */
    UCP_WIRE_BODY = UCT_AM_ID_BODY
} ucp_wire_id_t;

/* Connection keys. The ordered lane uses the key itself, and every other lane the next number. */
#define UCP_WIRE_KEY_STEP     2
#define UCP_WIRE_KEY_SIDE     1
#define UCP_WIRE_KEY_SOCKADDR UCS_BIT(63) /* drawn at random, not counted */

typedef struct {
    uint64_t key;
    uint32_t resource; /* the sender's, which this lane leaves from */
    uint16_t replays;  /* the sender's messages will be REPLAY messages */
    uint16_t handles_errors;
} ucp_wire_hello_t;

typedef struct {
    uint16_t id;
    uint16_t wants_reply;
    uint32_t header_length;
} ucp_wire_am_t;

/* A buffer that the peer may reach by puts and gets. */
typedef struct {
    uint64_t address;
    union {
        uint32_t round;       /* RTR of a shared copy: its number in the shared word */
        uint32_t takes_parts; /* RTR for messages: the data may come as a PART on each rail */
    };
    uint16_t rkeys_length; /* of the ucp_wire_rail_key_t behind the head, without their padding */
    uint16_t protocol;     /* ucp_proto_t */
} ucp_wire_buffer_t;

/* The rkey for one rail. Its bytes follow, and then the next of these. */
typedef struct {
    uint8_t resource; /* of the buffer's owner */
    uint8_t length;
} ucp_wire_rail_key_t;

/* Ready to send. */
typedef struct {
    uint64_t request;
    uint64_t length;
    ucp_wire_buffer_t buffer;
} ucp_wire_rts_t;

/* Ready to receive the whole message. */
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

/* Flags in the low bits of a signal's address. Without SET, the value is added to the word. */
#define UCP_WIRE_SIGNAL_SET    UCS_BIT(0)
#define UCP_WIRE_SIGNAL_STRONG UCS_BIT(1)
#define UCP_WIRE_SIGNAL_BITS   (sizeof(uint64_t) - 1)

typedef struct {
    ucp_wire_access_t access; /* of the data, which may be empty */
    uint64_t region;
    uint64_t address;
    uint64_t value;
} ucp_wire_signal_t;

/* A flag in the length of a get's answer: the data is valid only if the DONE behind it says so. */
#define UCP_WIRE_DATA_TENTATIVE UCS_BIT(63)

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
    uint32_t received; /* how many REPLAY messages its sender has had */
    uint64_t id;       /* of the message inside; UCP_WIRE_REPLAY if there is none, and no number */
} ucp_wire_replay_t;

typedef struct {
    uint64_t request;
    int64_t status;
} ucp_wire_done_t;

/*
 * The head of a tagged or active message. A single message has only the first word, a LONG one also
 * the length, and an RTS all of it.
 */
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
    ucp_wire_replay_t replay;
    ucp_wire_done_t done;
} ucp_wire_head_t;

_Static_assert(sizeof(ucp_wire_head_t) == 56, "heads are whole words, with no hidden padding");

static inline size_t ucp_wire_pad(size_t length)
{
    return ucs_align_up(length, sizeof(uint64_t));
}

/* A status that a peer sent, made safe to complete a request with. */
static inline ucs_status_t ucp_wire_status(int64_t status)
{
    bool is_final = status <= UCS_OK && status > UCS_ERR_LAST && status != UCS_ERR_NO_RESOURCE;
    return is_final ? (ucs_status_t)status : UCS_ERR_IO_ERROR;
}

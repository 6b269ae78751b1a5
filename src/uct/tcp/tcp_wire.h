/*
 * The addresses and the wire format of the tcp transport. Numbers are little-endian.
 *
 * The end that connects first sends a hello, which gets no answer. Frames follow in both
 * directions. Each starts with one word that holds its length and its type.
 *
 * If both ends connect at once, each sends on the socket that it opened. The end with the lower
 * interface id answers the other's hello with INVITE. The end with the higher id then sends MOVED
 * as the last frame on its own socket, and continues on the other socket. So at any time each end
 * has exactly one socket from which it reads messages.
 */
#pragma once

#include <uct/api/uct_def.h>

#include <ucs/sys/compiler.h>

#include <assert.h>

#define UCT_TCP_MAGIC   0x7074574c /* "LWtp" */
#define UCT_TCP_VERSION 3

#define UCT_TCP_ALIGN       8
#define UCT_TCP_MAX_MESSAGE (32 * 1024UL)
#define UCT_TCP_MAX_BODY    (1UL << 48)

typedef struct __attribute__((packed)) {
    uint64_t stack; /* identifies the host and the network namespace */
    uint8_t ip[16]; /* IPv4 takes the first four */
    uint8_t ip_version;
    uint8_t prefix_bits;
    uint8_t is_loopback;
    uint8_t is_confined; /* reaches only its own subnet */
} uct_tcp_device_address_t;

typedef struct __attribute__((packed)) {
    uint64_t id;
    uint16_t port;
    uint16_t probe_s; /* idle time before its sockets send keepalive probes; 0 for never */
} uct_tcp_iface_address_t;

typedef struct {
    uint32_t magic;
    uint16_t version;
    uint16_t probe_s; /* the sender's keepalive interval */
    uint64_t to_id;   /* shows that the sender holds our address */
    uint64_t from_id;
    uint64_t key;
} uct_tcp_hello_t;

/* Frame types. A type below these is the id of an active message, padded to UCT_TCP_ALIGN. */
enum {
    UCT_TCP_FRAME_BODY = UCT_AM_ID_MAX, /* the rest of a long message, without padding */
    UCT_TCP_FRAME_INVITE,
    UCT_TCP_FRAME_MOVED,
    UCT_TCP_FRAME_ASK_ACK /* asks for a tcp acknowledgement now; no frame answers it */
};

typedef uint64_t uct_tcp_frame_t;

UCS_INLINE uct_tcp_frame_t uct_tcp_frame(unsigned type, uint64_t length)
{
    return length << 8 | type;
}

UCS_INLINE unsigned uct_tcp_frame_type(uct_tcp_frame_t frame)
{
    return frame & 0xff;
}

UCS_INLINE uint64_t uct_tcp_frame_length(uct_tcp_frame_t frame)
{
    return frame >> 8;
}

/* The bytes that a message of this length takes on the wire. */
UCS_INLINE size_t uct_tcp_frame_size(size_t length)
{
    return sizeof(uct_tcp_frame_t) + ucs_align_up(length, UCT_TCP_ALIGN);
}

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are sent as they are stored");
static_assert(sizeof(uct_tcp_hello_t) == 32, "it has no holes, and keeps frames aligned");

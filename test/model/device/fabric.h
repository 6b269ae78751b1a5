/*
 * The fabric: what adapters say to each other, and the links that carry it.
 *
 * Each process is a node, with a LID for each device. A link carries one node's requests to another
 * and the answers back, in order and without loss. Where a real responder would drop a request,
 * this one says so, and the requester then waits as if for a timeout. Mere slowness never fails a
 * QP.
 */
#ifndef MODEL_FABRIC_H
#define MODEL_FABRIC_H

#include "model.h"

#include <poll.h>

#define MODEL_MAX_PAYLOAD 32768
#define MODEL_GRH_SIZE    sizeof(struct ibv_grh)

enum model_packet_kind {
    MODEL_REQUEST,  /* part of an RC message */
    MODEL_DATAGRAM, /* never answered; its payload begins with room for a GRH */
    MODEL_RESULT,   /* part of what a read or atomic fetched, or an empty acknowledgement */
    MODEL_NOT_READY,
    MODEL_REFUSED,
    MODEL_DROPPED
};

/* Every atomic, in the form of a masked one. */
struct model_atomic {
    uint64_t swap_or_add, compare;
    uint64_t swap_mask, compare_mask;
    uint64_t boundaries; /* the bits out of which an addition does not carry */
};

struct model_packet {
    uint8_t kind;
    uint8_t opcode;
    uint8_t code; /* the syndrome of REFUSED, or the timer of NOT_READY */
    uint8_t path_mtu, service_level;
    uint8_t reads; /* that the requester has in flight, with this one */
    bool solicited, global;
    uint16_t source_lid, target_lid;
    uint32_t source_qpn, target_qpn;
    uint32_t psn; /* one for each message */
    uint32_t attempt;
    uint32_t length;       /* of the message */
    uint32_t offset, size; /* of this payload within it */
    uint32_t key;          /* rkey or qkey */
    uint32_t immediate;    /* big-endian */
    uint64_t address;
    uint64_t due_ns;        /* an answer stays on the wire until then */
    uint8_t target_gid[16]; /* if global */
    struct model_atomic atomic;
    uint8_t payload[];
};

struct model_link;

int model_fabric_join(void);
void model_fabric_leave(void);
void model_fabric_forget(void);
unsigned model_fabric_node(void);
uint16_t model_fabric_lid(const struct model_device *device);

/* Returns the link for requests to this LID, or NULL if nobody is there. */
struct model_link *model_fabric_route(uint16_t lid);

/* Returns room for the largest packet, or NULL while the link is full. */
struct model_packet *model_link_reserve(struct model_link *link);
void model_link_send(struct model_link *link, const struct model_packet *packet);

bool model_fabric_deliver(void);
void model_fabric_wake_peers(void);

/* For the adapter thread alone: what to sleep on, and then what to do about it. */
struct pollfd *model_fabric_sockets(unsigned *count);
void model_fabric_serve_sockets(void);

#endif

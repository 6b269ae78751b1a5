/* What the files of this folder share. */
#pragma once

#include <ucp/connect/connect.h>

#include <ucs/datastruct/hash.h>
#include <ucs/sys/sys.h>

/* This folder's struct in an endpoint. Every endpoint has one until it retires. */
typedef struct {
    ucp_ep_h ep;
    ucs_hash_node_t node;      /* by the peer's id and the key, while the endpoint is bound */
    ucp_ep_h partner;          /* the other end, if the two are a loopback pair on this worker */
    struct ucp_socket *socket; /* while it connects by socket address */
    struct sockaddr_storage *sockaddrs; /* local, then remote; or NULL */
    ucp_request_t *closing;             /* a close that waits for the abort */
    bool heard_bye;
} ucp_connection_t;

/* This folder's struct in a worker. */
typedef struct {
    ucs_hash_t connections;
    ucs_hash_t peers;
    ucp_ep_h spare_partner; /* the second end of a loopback pair, until the user asks for it */
    ucs_list_link_t sockets;
} ucp_connector_t;

static inline ucp_connection_t *ucp_connection(const ucp_ep_t *ep)
{
    return ep->states[UCP_SLOT_CONNECT];
}

static inline ucp_connector_t *ucp_connector(ucp_worker_h worker)
{
    return worker->states[UCP_SLOT_CONNECT];
}

static inline uint64_t ucp_connect_random_key(void)
{
    return ucs_align_down(ucs_sys_random64(), UCP_WIRE_KEY_STEP) | UCP_WIRE_KEY_SOCKADDR;
}

/* pair.c */

/* Makes a CONNECTING endpoint. Logs an error and returns NULL if memory has run out. */
ucp_ep_h ucp_connect_new_ep(ucp_worker_h worker);

/* ucp_lanes_init(), after which ucp_connect_find() finds the endpoint. */
ucs_status_t ucp_connect_bind(ucp_ep_h ep, const ucp_peer_address_t *peer, uint64_t key,
                              const ucp_lane_ends_t *ordered);
ucp_ep_h ucp_connect_find(ucp_worker_h worker, uint64_t peer_id, uint64_t key);

/* Makes two bound endpoints of one worker a loopback pair. They are then READY, or have failed. */
void ucp_connect_join(ucp_ep_h ep, ucp_ep_h partner);

/* Takes a bound endpoint out of the table, and sees that its key is not used again. */
void ucp_connect_unbind(ucp_ep_h ep);

/* Whether a connection that used side lanes has ended, so that a late hello must not restart it. */
bool ucp_connect_is_over(ucp_worker_h worker, uint64_t peer_id, uint64_t key);

/* hello.c */
void ucp_connect_on_hello(void *owner, void *data, size_t length, uct_ep_h source, unsigned id);

/* Pairing an endpoint with the peer's: by counting, and by the hello that opens each lane. */
#include <ucp/connect/socket.h>

/*
 * A worker that we have made endpoints to, or that has been and gone: keyed by its id and 0. Under
 * its id and a key above next_key, an entry only says that the connection with that key is over.
 * Under a side lane's key, it says that no late hello may start that connection again.
 */
typedef struct ucp_peer {
    ucs_hash_node_t node;
    struct ucp_peer *next;
    uint64_t next_key;
} ucp_peer_t;

static ucp_peer_t *ucp_peer_get(ucp_worker_h worker, uint64_t id, uint64_t key)
{
    ucs_hash_node_t *node = ucs_hash_find(&ucp_connector(worker)->peers_by_id, id, key);
    if (node != NULL) {
        return ucs_container_of(node, ucp_peer_t, node);
    }

    ucp_peer_t *peer = calloc(1, sizeof(*peer));
    if (peer != NULL) {
        peer->next = ucp_connector(worker)->peers;
        ucp_connector(worker)->peers = peer;
        ucs_hash_add(&ucp_connector(worker)->peers_by_id, &peer->node, id, key);
    }
    return peer;
}

static void ucp_peer_pass_key(ucp_worker_h worker, ucp_peer_t *peer)
{
    do {
        peer->next_key += UCP_WIRE_KEY_STEP;
    } while (ucs_hash_find(&ucp_connector(worker)->peers_by_id, peer->node.key[0],
                           peer->next_key) != NULL);
}

void ucp_connect_free_peers(ucp_worker_h worker)
{
    while (ucp_connector(worker)->peers != NULL) {
        ucp_peer_t *peer = ucp_connector(worker)->peers;
        ucp_connector(worker)->peers = peer->next;
        free(peer);
    }
    ucs_hash_cleanup(&ucp_connector(worker)->peers_by_id);
    ucs_hash_cleanup(&ucp_connector(worker)->connections);
}

static ucp_ep_h ucp_connect_find(ucp_worker_h worker, uint64_t peer_id, uint64_t key)
{
    ucs_hash_node_t *node = ucs_hash_find(&ucp_connector(worker)->connections, peer_id, key);
    return node != NULL ? ucs_container_of(node, ucp_connection_t, node)->ep : NULL;
}

ucp_ep_h ucp_connect_new_ep(ucp_worker_h worker)
{
    ucp_ep_h ep = ucp_ep_new(worker);
    if (ep == NULL) {
        return NULL;
    }
    ucp_channel_select(ep, false);
    if (ucp_ep_make_state(ep, UCP_SLOT_CONNECT, sizeof(ucp_connection_t)) == NULL) {
        ucp_ep_fail(ep, UCS_ERR_CANCELED, "it was never made");
        return NULL;
    }
    ucp_connection(ep)->ep = ep;
    return ep;
}

static ucs_status_t ucp_connect_bind_to(ucp_ep_h ep, const ucp_peer_address_t *peer, uint64_t key,
                                        uct_iface_h ours, uint64_t theirs)
{
    ucs_status_t status = ucp_lanes_init(ep, peer, key, ours, theirs);
    if (status == UCS_OK) {
        ucs_hash_add(&ucp_connector(ep->worker)->connections, &ucp_connection(ep)->node,
                     peer->head->worker_id, key);
    }
    return status;
}

ucs_status_t ucp_connect_bind(ucp_ep_h ep, const ucp_peer_address_t *peer, uint64_t key)
{
    return ucp_connect_bind_to(ep, peer, key, NULL, 0);
}

void ucp_connect_unbind(ucp_ep_h ep)
{
    ucs_hash_node_t *node = &ucp_connection(ep)->node;
    uint64_t peer_id = node->key[0], key = node->key[1];

    ucs_hash_remove(&ucp_connector(ep->worker)->connections, node);

    /* The peer may not have seen this connection end yet, so our user must not get its key. */
    ucp_peer_t *peer = key & UCP_WIRE_KEY_SOCKADDR ? NULL : ucp_peer_get(ep->worker, peer_id, 0);
    if (peer != NULL && key == peer->next_key) {
        ucp_peer_pass_key(ep->worker, peer);
    } else if (peer != NULL && key > peer->next_key) {
        ucp_peer_get(ep->worker, peer_id, key);
    }
    if (peer != NULL && ucp_channel_uses_side_lanes(ep)) {
        ucp_peer_get(ep->worker, peer_id, key + UCP_WIRE_KEY_SIDE);
    }
}

/* A lane to our own interface is connected to itself, so the two swap what they get. */
void ucp_connect_join(ucp_ep_h ep, ucp_ep_h partner)
{
    ucp_connection(ep)->partner = partner;
    ucp_connection(partner)->partner = ep;
    if (ucp_channel_open(ep, partner) && ucp_channel_open(partner, ep)) {
        ucp_ep_schedule(ep);
        ucp_ep_schedule(partner);
    }
}

/* A hello that has been checked. */
typedef struct {
    ucp_worker_h worker;
    uct_iface_h iface; /* that it came in on */
    ucp_wire_hello_t head;
    ucp_peer_address_t peer;
} ucp_hello_t;

/* The endpoint's lane that a hello has come in on, or UCP_NO_LANE. */
static ucp_lane_t ucp_hello_lane(const ucp_hello_t *hello, const ucp_ep_t *ep)
{
    for (ucp_lane_t lane = 0; lane < ep->config->key.lane_count; lane++) {
        if (ucp_ep_iface(ep, lane)->handle == hello->iface &&
            ep->config->key.lanes[lane].peer_resource == hello->head.resource) {
            return lane;
        }
    }
    return UCP_NO_LANE;
}

/* Binds an end for the peer: a new one, or the one that waits for a client. May return NULL. */
static ucp_ep_h ucp_hello_bind(const ucp_hello_t *hello, ucp_ep_h ep, uct_iface_h ours)
{
    if (hello->head.key & UCP_WIRE_KEY_SOCKADDR) {
        /* The server has bound its end only to see that it can; the client's choice counts. */
        if (ep == NULL || ep->state != UCP_EP_CONNECTING) {
            return NULL;
        }
        ucp_connect_unbind(ep);
        ep->config = NULL;
    } else if ((ep = ucp_connect_new_ep(hello->worker)) == NULL) {
        return NULL;
    }

    ucs_status_t status =
        ucp_connect_bind_to(ep, &hello->peer, hello->head.key, ours, hello->head.resource);
    if (status != UCS_OK) {
        ucp_ep_fail(ep, status, "the peer cannot be answered");
        ucp_ep_forget_reason(ep);
        return NULL;
    }
    ucp_ep_set_state(ep, UCP_EP_UNUSED);
    return ep;
}

static void ucp_hello_answer(const ucp_hello_t *hello, ucp_ep_h ep)
{
    /* Where the two sides have chosen different lanes, each keeps to its own connection. */
    bool is_ours = ep != NULL && ucp_hello_lane(hello, ep) == UCP_LANE_ORDERED;
    bool is_unused = is_ours && ep->state == UCP_EP_UNUSED;

    /* Our end has moved to another lane, and a second end would be sent the same messages again. */
    if (is_ours && !is_unused && ep->channel->fixed_lane == 0) {
        return;
    }
    if (!is_unused && (ep = ucp_hello_bind(hello, ep, hello->iface)) == NULL) {
        return;
    }
    ep->peer->handles_errors = hello->head.handles_errors;
    ucp_channel_select(ep, hello->head.replays);
    if (ucp_channel_open(ep, ep)) {
        ucp_socket_on_hello(NULL, UCS_OK, ep);
        ucp_ep_schedule(ep); /* opens the fast path, and runs what has waited */
    }
}

/* A hello on another lane may be ahead of that on the ordered lane, which may even be lost. */
static void ucp_hello_answer_side(const ucp_hello_t *hello, ucp_ep_h ep)
{
    if (ep == NULL || ep->state == UCP_EP_CONNECTING) {
        ep = ucp_hello_bind(hello, ep, NULL);
    }
    if (ep != NULL && ep->state == UCP_EP_UNUSED) {
        ucp_channel_select(ep, hello->head.replays);
        ucp_channel_say_hello(ep, ucp_socket_on_hello);
        ucp_ep_schedule(ep);
    }

    ucp_lane_t lane = ep != NULL ? ucp_hello_lane(hello, ep) : UCP_NO_LANE;
    if (lane != UCP_NO_LANE && lane != UCP_LANE_ORDERED) {
        ucp_channel_accept_lane(ep, lane);
    }
}

static void ucp_hello_take(ucp_hello_t *hello, const void *address, size_t length,
                           uint64_t lane_key)
{
    const char *fault = ucp_address_unpack(address, length, &hello->peer);
    uint64_t key = hello->head.key;

    if (fault != NULL || key != (lane_key & ~UCP_WIRE_KEY_SIDE)) {
        ucs_warn("refused a connection: the peer's address %s", fault ?: "has a bad key");
        return;
    }

    uint64_t peer_id = hello->peer.head->worker_id;
    ucp_ep_h ep = ucp_connect_find(hello->worker, peer_id, key);
    if (ucs_hash_find(&ucp_connector(hello->worker)->peers_by_id, peer_id,
                      key + UCP_WIRE_KEY_SIDE) != NULL) {
        ucs_debug("refused a lane of a connection that is over");
    } else if (lane_key & UCP_WIRE_KEY_SIDE) {
        ucp_hello_answer_side(hello, ep);
    } else {
        ucp_hello_answer(hello, ep);
    }
}

void ucp_connect_on_hello(void *owner, void *data, size_t length, uct_ep_h source, unsigned id)
{
    uct_ep_info_t lane = uct_ext_ep_query(source);
    ucp_hello_t hello = {.worker = lane.receiver_arg, .iface = source->iface};
    size_t head_length = ucs_min(length, sizeof(hello.head));

    if (lane.is_claimed) {
        return; /* our own hello has crossed it */
    }

    /* In shared memory the peer could change its address after we have checked it. */
    void *address = malloc(length + 1);
    if (address != NULL) {
        memcpy(&hello.head, data, head_length);
        memcpy(address, (char *)data + head_length, length - head_length);
        ucp_hello_take(&hello, address, length - head_length, lane.key);
        free(address);
    } else {
        ucs_error("refused a connection: no memory for the peer's address");
    }
    if (!uct_ext_ep_query(source).is_claimed) {
        uct_ep_destroy(source);
    }
}

static ucs_status_t ucp_connect_new_bound(ucp_worker_h worker, const ucp_peer_address_t *address,
                                          uint64_t key, ucp_ep_h *ep_p)
{
    ucp_ep_h ep = *ep_p = ucp_connect_new_ep(worker);
    ucs_status_t status = ep != NULL ? ucp_connect_bind(ep, address, key) : UCS_ERR_NO_MEMORY;
    if (status == UCS_OK) {
        ucp_ep_set_state(ep, UCP_EP_UNUSED);
        ucp_channel_select(ep, false);
    } else if (ep != NULL) {
        ucp_ep_fail(ep, UCS_ERR_CANCELED, "it was never made");
    }
    return status;
}

/* With NO_LOOPBACK, two endpoints in a row to the worker itself are the ends of one connection. */
static ucs_status_t ucp_connect_loopback_pair(ucp_worker_h worker,
                                              const ucp_peer_address_t *address, ucp_ep_h *ep_p)
{
    if (ucp_connector(worker)->spare_partner != NULL) {
        *ep_p = ucp_connector(worker)->spare_partner;
        ucp_connector(worker)->spare_partner = NULL;
        ucp_ep_wake(*ep_p); /* the first end may have been closed meanwhile */
        return UCS_OK;
    }

    ucp_ep_h partner;
    ucs_status_t status =
        ucp_connect_new_bound(worker, address, ucp_connect_random_key(), &partner);
    if (status != UCS_OK) {
        return status;
    }
    status = ucp_connect_new_bound(worker, address, ucp_connect_random_key(), ep_p);
    if (status != UCS_OK) {
        ucp_ep_fail(partner, UCS_ERR_CANCELED, "it was never made");
        return status;
    }
    partner->holder = UCP_EP_REPLY;
    ucp_connector(worker)->spare_partner = partner;
    ucp_connect_join(*ep_p, partner);
    return UCS_OK;
}

static ucs_status_t ucp_connect_by_address(ucp_worker_h worker, const ucp_ep_params_t *params,
                                           ucp_ep_h *ep_p)
{
    ucp_peer_address_t address;
    const char *fault = ucp_address_unpack(params->address, SIZE_MAX, &address);
    if (fault != NULL) {
        ucs_error("cannot make an endpoint: the peer's address %s", fault);
        return UCS_ERR_INVALID_ADDR;
    }

    uint64_t peer_id = address.head->worker_id;
    if (peer_id == worker->id &&
        (UCP_PARAM(params, UCP_EP_PARAM_FIELD_FLAGS, flags, 0) & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK)) {
        return ucp_connect_loopback_pair(worker, &address, ep_p);
    }
    ucp_peer_t *peer = ucp_peer_get(worker, peer_id, 0);
    if (peer == NULL) {
        return ucs_no_memory("an endpoint");
    }

    /* Take over the end that the peer has opened, unless it has left that empty. */
    for (;; ucp_peer_pass_key(worker, peer)) {
        ucp_ep_h ep = *ep_p = ucp_connect_find(worker, peer_id, peer->next_key);
        if (ep == NULL) {
            ucs_status_t status = ucp_connect_new_bound(worker, &address, peer->next_key, ep_p);
            if (status != UCS_OK) {
                return status;
            }
            break;
        }
        if (ep->holder < UCP_EP_OWNED &&
            ((ep->flags & UCP_EP_HAS_UNREAD_DATA) ||
             !(ucp_connection(ep)->heard_bye || ucp_ep_has_failed(ep)))) {
            /* It may have had a bye or a failure, with nobody to tell. */
            if (ucp_connection(ep)->heard_bye || ucp_ep_has_failed(ep)) {
                ucp_ep_wake(ep);
            }
            break;
        }
    }
    ucp_peer_pass_key(worker, peer);
    return UCS_OK;
}

ucs_status_t ucp_connect_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p)
{
    if (params->field_mask & UCP_EP_PARAM_FIELD_CONN_REQUEST) {
        return ucp_server_accept(worker, params->conn_request, ep_p);
    }
    if (params->field_mask & UCP_EP_PARAM_FIELD_SOCK_ADDR) {
        return ucp_client_connect(worker, params, ep_p);
    }
    if (params->field_mask & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS) {
        return ucp_connect_by_address(worker, params, ep_p);
    }
    ucs_error("an endpoint needs a worker address, a socket address or a connection request");
    return UCS_ERR_INVALID_PARAM;
}

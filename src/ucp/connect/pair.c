/* Making endpoints, and pairing each with the peer's: both sides count their connection keys. */
#include <ucp/connect/socket.h>

/*
 * What we remember about a peer's worker. An entry is keyed by the worker's id and one of these:
 *   0                     the entry that counts next_key
 *   a key above next_key  says that the connection with this key has ended
 *   a side lane's key     says that no late hello may restart that connection
 */
typedef struct {
    ucs_hash_node_t node; /* first, for ucs_hash_free_nodes() */
    uint64_t next_key;
} ucp_peer_t;

static ucp_peer_t *ucp_peer_find(ucp_worker_h worker, uint64_t id, uint64_t key)
{
    return (ucp_peer_t *)ucs_hash_find(&ucp_connector(worker)->peers, id, key);
}

static ucp_peer_t *ucp_peer_get(ucp_worker_h worker, uint64_t id, uint64_t key)
{
    ucp_peer_t *peer = ucp_peer_find(worker, id, key);

    if (peer == NULL && (peer = calloc(1, sizeof(*peer))) != NULL) {
        ucs_hash_add(&ucp_connector(worker)->peers, &peer->node, id, key);
    }
    return peer;
}

static void ucp_peer_pass_key(ucp_worker_h worker, ucp_peer_t *peer)
{
    do {
        peer->next_key += UCP_WIRE_KEY_STEP;
    } while (ucp_peer_find(worker, peer->node.key[0], peer->next_key) != NULL);
}

bool ucp_connect_is_over(ucp_worker_h worker, uint64_t peer_id, uint64_t key)
{
    return ucp_peer_find(worker, peer_id, key + UCP_WIRE_KEY_SIDE) != NULL;
}

ucp_ep_h ucp_connect_find(ucp_worker_h worker, uint64_t peer_id, uint64_t key)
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
        ucp_ep_fail(ep, UCS_ERR_CANCELED, "it could not be created");
        return NULL;
    }
    ucp_connection(ep)->ep = ep;
    return ep;
}

ucs_status_t ucp_connect_bind(ucp_ep_h ep, const ucp_peer_address_t *peer, uint64_t key,
                              const ucp_lane_ends_t *ordered)
{
    ucs_status_t status = ucp_lanes_init(ep, peer, key, ordered);
    if (status == UCS_OK) {
        ucs_hash_add(&ucp_connector(ep->worker)->connections, &ucp_connection(ep)->node,
                     peer->head->worker_id, key);
    }
    return status;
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

/* A lane to our own interface is connected to itself, so each end's lane delivers to the other. */
void ucp_connect_join(ucp_ep_h ep, ucp_ep_h partner)
{
    ucp_connection(ep)->partner = partner;
    ucp_connection(partner)->partner = ep;
    if (ucp_channel_open(ep, partner) && ucp_channel_open(partner, ep)) {
        ucp_ep_schedule(ep);
        ucp_ep_schedule(partner);
    }
}

static ucs_status_t ucp_connect_new_bound(ucp_worker_h worker, const ucp_peer_address_t *address,
                                          uint64_t key, ucp_ep_h *ep_p)
{
    ucp_ep_h ep = *ep_p = ucp_connect_new_ep(worker);
    ucs_status_t status = ep != NULL ? ucp_connect_bind(ep, address, key, NULL) : UCS_ERR_NO_MEMORY;
    if (status == UCS_OK) {
        ucp_ep_set_state(ep, UCP_EP_UNUSED);
        ucp_channel_select(ep, false);
    } else if (ep != NULL) {
        ucp_ep_fail(ep, UCS_ERR_CANCELED, "it could not be created");
    }
    return status;
}

/* With NO_LOOPBACK, two endpoints in a row to the worker itself are the ends of one connection. */
static ucs_status_t ucp_connect_loopback_pair(ucp_worker_h worker,
                                              const ucp_peer_address_t *address, ucp_ep_h *ep_p)
{
    ucp_ep_h partner = ucp_connector(worker)->spare_partner;

    if (partner != NULL) {
        ucp_connector(worker)->spare_partner = NULL;
        ucp_ep_wake(partner); /* the first end may have been closed meanwhile */
        *ep_p = partner;
        return UCS_OK;
    }

    ucs_status_t status =
        ucp_connect_new_bound(worker, address, ucp_connect_random_key(), &partner);
    if (status != UCS_OK) {
        return status;
    }
    status = ucp_connect_new_bound(worker, address, ucp_connect_random_key(), ep_p);
    if (status != UCS_OK) {
        ucp_ep_fail(partner, UCS_ERR_CANCELED, "it could not be created");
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

    /* Take over the end that the peer has opened, unless that has ended with no unread data. */
    while ((*ep_p = ucp_connect_find(worker, peer_id, peer->next_key)) != NULL) {
        ucp_ep_h ep = *ep_p;
        bool has_ended = ucp_connection(ep)->heard_bye || ucp_ep_has_failed(ep);

        ucp_peer_pass_key(worker, peer);
        if (ep->holder < UCP_EP_OWNED && (!has_ended || (ep->flags & UCP_EP_HAS_UNREAD_DATA))) {
            if (has_ended) {
                ucp_ep_wake(ep); /* until now there was no user to tell */
            }
            return UCS_OK;
        }
    }

    ucs_status_t status = ucp_connect_new_bound(worker, &address, peer->next_key, ep_p);
    if (status == UCS_OK) {
        ucp_peer_pass_key(worker, peer);
    }
    return status;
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

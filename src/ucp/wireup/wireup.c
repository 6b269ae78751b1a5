#include <ucp/wireup/wireup.h>

#include <ucp/core/failover.h>
#include <ucp/core/lane.h>
#include <ucp/core/send.h>
#include <ucp/flow/flow.h>
#include <ucp/stream/stream.h>
#include <ucp/wireup/sockaddr.h>

#include <ucs/debug/log.h>

#include <stdlib.h>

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
    ucs_hash_node_t *node = ucs_hash_find(&worker->peers_by_id, id, key);
    if (node != NULL) {
        return ucs_container_of(node, ucp_peer_t, node);
    }

    ucp_peer_t *peer = calloc(1, sizeof(*peer));
    if (peer != NULL) {
        peer->next = worker->peers;
        worker->peers = peer;
        ucs_hash_add(&worker->peers_by_id, &peer->node, id, key);
    }
    return peer;
}

static void ucp_peer_pass_key(ucp_worker_h worker, ucp_peer_t *peer)
{
    do {
        peer->next_key += UCP_WIRE_KEY_STEP;
    } while (ucs_hash_find(&worker->peers_by_id, peer->node.key[0], peer->next_key) != NULL);
}

void ucp_wireup_cleanup(ucp_worker_h worker)
{
    while (worker->peers != NULL) {
        ucp_peer_t *peer = worker->peers;
        worker->peers = peer->next;
        free(peer);
    }
    ucs_hash_cleanup(&worker->peers_by_id);
    ucs_hash_cleanup(&worker->eps_by_key);
}

static ucp_ep_h ucp_wireup_find(ucp_worker_h worker, uint64_t peer_id, uint64_t key)
{
    ucs_hash_node_t *node = ucs_hash_find(&worker->eps_by_key, peer_id, key);
    return node != NULL ? ucs_container_of(node, ucp_ep_t, node) : NULL;
}

static ucs_status_t ucp_wireup_bind_to(ucp_ep_h ep, const ucp_peer_address_t *peer, uint64_t key,
                                       const uct_base_iface_t *ours, uint64_t theirs)
{
    const ucp_address_entry_t *entries[UCP_MAX_LANES];
    const ucp_route_t *route;

    ucs_status_t status = ucp_route_select(ep->worker, peer, ours, theirs, &route, entries);
    if (status != UCS_OK || (status = ucp_lanes_init(ep, route, entries)) != UCS_OK) {
        return status;
    }

    ep->peer_window = peer->head->window;
    ucp_flow_init(&ep->flow, ep->peer_window, ep->worker->budget.window);
    ep->peer_context = peer->head->context_id;
    ep->state = UCP_EP_UNUSED;
    ucs_hash_add(&ep->worker->eps_by_key, &ep->node, peer->head->worker_id, key);
    return UCS_OK;
}

ucs_status_t ucp_wireup_bind(ucp_ep_h ep, const ucp_peer_address_t *peer, uint64_t key)
{
    return ucp_wireup_bind_to(ep, peer, key, NULL, 0);
}

void ucp_wireup_forget(ucp_ep_h ep)
{
    if (ep->route == NULL) {
        return;
    }
    ucs_hash_remove(&ep->worker->eps_by_key, &ep->node);

    /* The peer may not have seen this connection end yet, so our user must not get its key. */
    uint64_t peer_id = ep->node.key[0], key = ucp_ep_key(ep);
    ucp_peer_t *peer = key & UCP_WIRE_KEY_SOCKADDR ? NULL : ucp_peer_get(ep->worker, peer_id, 0);
    if (peer != NULL && key == peer->next_key) {
        ucp_peer_pass_key(ep->worker, peer);
    } else if (peer != NULL && key > peer->next_key) {
        ucp_peer_get(ep->worker, peer_id, key);
    }
    if (peer != NULL && (ep->failover != NULL || ep->side_rx != NULL)) {
        ucp_peer_get(ep->worker, peer_id, key + UCP_WIRE_KEY_SIDE);
    }
}

void ucp_wireup_disconnect(ucp_ep_h ep)
{
    uint64_t peer_id = ep->node.key[0];

    ucp_lanes_close(ep);
    ucp_budget_forget(ep);
    ucp_wireup_forget(ep);
    ucp_ep_free_connection(ep);
    ep->state = UCP_EP_UNUSED;
    ep->heard_bye = false;
    ep->lost_lanes = ep->greeted_lanes = 0;
    ep->round = 0;
    ep->rails_deadline = 0;
    ucp_ep_set_clear(ep, false);
    ucp_flow_init(&ep->flow, ep->peer_window, ep->worker->budget.window);

    /* No endpoint that either program makes will count up to a random key. */
    ucs_hash_add(&ep->worker->eps_by_key, &ep->node, peer_id,
                 ucp_sockaddr_new_key() & ~UCP_WIRE_KEY_SOCKADDR);
}

/* What arrives on the lane goes to `receiver`: the endpoint itself, unless it has a twin. */
static bool ucp_wireup_open(ucp_ep_h ep, ucp_ep_h receiver)
{
    ucs_status_t status = ucp_lane_open(ep, UCP_LANE_ORDERED, receiver);
    if (status != UCS_OK) {
        ucp_ep_fail(ep, status, "cannot open a lane: %s", ucs_status_string(status));
        return false;
    }
    ep->state = UCP_EP_READY;
    ucp_ep_note_work(ep);
    if (ep->wants_failover) {
        ucp_failover_start(ep);
    }
    return true;
}

/* A lane to our own interface is connected to itself, so the two swap what they get. */
void ucp_wireup_join(ucp_ep_h ep, ucp_ep_h twin)
{
    ep->twin = twin;
    twin->twin = ep;
    if (ucp_wireup_open(ep, twin) && ucp_wireup_open(twin, ep)) {
        ucp_ep_schedule(ep);
        ucp_ep_schedule(twin);
    }
}

static void ucp_wireup_on_hello_sent(void *handle, ucs_status_t status, void *ep)
{
    if (status == UCS_OK) {
        ucp_sockaddr_on_greeted(ep);
    }
}

void ucp_wireup_greet(ucp_ep_h ep)
{
    const ucp_address_head_t *address = ep->worker->address.head;

    ucp_request_t *request =
        ucp_wireup_open(ep, ep) ? ucp_request_get_internal(ep, ucp_wireup_on_hello_sent, ep) : NULL;
    if (request != NULL) {
        request->out.head.hello = ucp_lane_hello(ep, UCP_LANE_ORDERED);
        ucp_message_prepare(request, UCP_WIRE_HELLO, sizeof(ucp_wire_hello_t), false);
        request->out.extra = address;
        request->out.extra_length = address->seal.length;
        ucp_ep_post_first(ep, request, ucp_message_step);
    }
}

void ucp_wireup_close_lanes(ucp_ep_h ep)
{
    ucp_ep_h twin = ep->twin;

    if (twin != NULL) {
        ep->twin = twin->twin = NULL;
        if (twin->lanes[UCP_LANE_ORDERED] != NULL) {
            uct_base_ep(twin->lanes[UCP_LANE_ORDERED])->owner = NULL;
        }
        ucp_ep_fail(twin, UCS_ERR_CONNECTION_RESET, "its other end has gone");
    }
    ucp_lanes_close(ep);
}

/* The endpoint's lane that a hello has come in on, or UCP_NO_LANE. */
static ucp_lane_t ucp_wireup_greeted_lane(const ucp_ep_t *ep, const ucp_dispatch_t *dispatch,
                                          const ucp_wire_hello_t *hello)
{
    for (ucp_lane_t lane = 0; lane < ep->route->key.lane_count; lane++) {
        if (ucp_ep_iface(ep, lane) == dispatch->iface &&
            ep->route->key.lanes[lane].peer_resource == hello->resource) {
            return lane;
        }
    }
    return UCP_NO_LANE;
}

/* Binds an end for the peer: a new one, or the one that waits for a client. May return NULL. */
static ucp_ep_h ucp_wireup_bind_answer(ucp_worker_h worker, ucp_ep_h found,
                                       const ucp_wire_hello_t *hello,
                                       const ucp_peer_address_t *peer, const uct_base_iface_t *ours)
{
    ucp_ep_h ep = found;

    if (hello->key & UCP_WIRE_KEY_SOCKADDR) {
        /* The server has bound its end only to see that it can; the client's choice counts. */
        if (ep == NULL || ep->state != UCP_EP_CONNECTING) {
            return NULL;
        }
        ucp_wireup_forget(ep);
        ep->route = NULL;
    } else {
        ep = ucp_ep_new(worker);
    }

    ucs_status_t status =
        ep != NULL ? ucp_wireup_bind_to(ep, peer, hello->key, ours, hello->resource) : UCS_OK;
    if (status != UCS_OK) {
        ep->is_explained = true;
        ucp_ep_fail(ep, status, "the peer cannot be answered");
        return NULL;
    }
    return ep;
}

static void ucp_wireup_answer(const ucp_dispatch_t *dispatch, const ucp_wire_hello_t *hello,
                              const ucp_peer_address_t *peer)
{
    /* Where the two sides have chosen different lanes, each keeps to its own connection. */
    ucp_ep_h ep = ucp_wireup_find(dispatch->worker, peer->head->worker_id, hello->key);
    bool is_ours = ep != NULL && ucp_wireup_greeted_lane(ep, dispatch, hello) == UCP_LANE_ORDERED;

    /* Our end has given this lane up, and a second end would be sent the same records again. */
    if (is_ours && ep->failover != NULL) {
        return;
    }
    if (!is_ours || ep->state != UCP_EP_UNUSED) {
        ep = ucp_wireup_bind_answer(dispatch->worker, ep, hello, peer, dispatch->iface);
    }
    if (ep == NULL) {
        return;
    }
    ep->wants_failover |= hello->has_records;
    ep->peer_handles_errors = hello->handles_errors;
    if (ucp_wireup_open(ep, ep)) {
        ucp_sockaddr_on_greeted(ep);
        ucp_ep_schedule(ep); /* opens the fast path, and runs what has waited */
    }
}

/* It may be ahead of the hello on the ordered lane, which may even be lost. */
static void ucp_wireup_answer_side(const ucp_dispatch_t *dispatch, const ucp_wire_hello_t *hello,
                                   const ucp_peer_address_t *peer)
{
    ucp_worker_h worker = dispatch->worker;
    ucp_ep_h ep = ucp_wireup_find(worker, peer->head->worker_id, hello->key);

    if (ep == NULL || ep->state == UCP_EP_CONNECTING) {
        ep = ucp_wireup_bind_answer(worker, ep, hello, peer, NULL);
    }
    if (ep != NULL && ep->state == UCP_EP_UNUSED) {
        ep->wants_failover |= hello->has_records;
        ucp_wireup_greet(ep);
        ucp_ep_schedule(ep);
    }

    ucp_lane_t lane = ep != NULL ? ucp_wireup_greeted_lane(ep, dispatch, hello) : UCP_NO_LANE;
    if (lane != UCP_NO_LANE && lane != UCP_LANE_ORDERED) {
        ucp_lane_get(ep, lane);
    }
}

ucs_status_t ucp_wireup_on_hello(void *arg, void *data, size_t length, unsigned flags)
{
    const ucp_dispatch_t *dispatch = arg;
    uct_base_ep_t *source = dispatch->iface->source;
    ucp_wire_hello_t *hello = dispatch->worker->scratch;
    ucp_peer_address_t peer;

    if (source->state != UCT_EP_UNCLAIMED) {
        return UCS_OK; /* our own hello has crossed it */
    }

    const char *fault = "is missing";
    if (length >= sizeof(*hello) && length <= dispatch->iface->attr.cap.am.max_bcopy) {
        memcpy(hello, data, length);
        fault = ucp_address_unpack(hello + 1, length - sizeof(*hello), &peer);
    }

    if (fault != NULL || hello->key != (uct_base_ep_key(source) & ~UCP_WIRE_KEY_SIDE)) {
        ucs_warn("refused a connection: the peer's address %s", fault ? fault : "has a bad key");
    } else if (ucs_hash_find(&dispatch->worker->peers_by_id, peer.head->worker_id,
                             hello->key + UCP_WIRE_KEY_SIDE) != NULL) {
        ucs_debug("refused a lane of a connection that is over");
    } else if (ucp_wire_is_side_lane(source)) {
        ucp_wireup_answer_side(dispatch, hello, &peer);
    } else {
        ucp_wireup_answer(dispatch, hello, &peer);
    }
    if (source->state == UCT_EP_UNCLAIMED) {
        uct_ep_destroy(&source->super);
    }
    return UCS_OK;
}

void ucp_wireup_on_bye(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ep->heard_bye = true;
    if (head->word != 0) {
        ucp_ep_fail(ep, UCS_ERR_CONNECTION_RESET, "the peer has closed its endpoint by force");
    }
    ucp_ep_schedule(ep);
}

static ucs_status_t ucp_wireup_new_bound(ucp_worker_h worker, const ucp_peer_address_t *address,
                                         uint64_t key, ucp_ep_h *ep_p)
{
    ucp_ep_h ep = *ep_p = ucp_ep_new(worker);
    ucs_status_t status = ep != NULL ? ucp_wireup_bind(ep, address, key) : UCS_ERR_NO_MEMORY;
    if (status != UCS_OK && ep != NULL) {
        ucp_ep_fail(ep, UCS_ERR_CANCELED, "it was never made");
    }
    return status;
}

/* With NO_LOOPBACK, two endpoints in a row to the worker itself are the ends of one connection. */
static ucs_status_t ucp_wireup_create_twin(ucp_worker_h worker, const ucp_peer_address_t *address,
                                           ucp_ep_h *ep_p)
{
    if (worker->spare_twin != NULL) {
        *ep_p = worker->spare_twin;
        worker->spare_twin = NULL;
        return UCS_OK;
    }

    ucp_ep_h twin;
    ucs_status_t status = ucp_wireup_new_bound(worker, address, ucp_sockaddr_new_key(), &twin);
    if (status != UCS_OK) {
        return status;
    }
    status = ucp_wireup_new_bound(worker, address, ucp_sockaddr_new_key(), ep_p);
    if (status != UCS_OK) {
        ucp_ep_fail(twin, UCS_ERR_CANCELED, "it was never made");
        return status;
    }
    twin->holder = UCP_EP_LENT;
    worker->spare_twin = twin;
    ucp_wireup_join(*ep_p, twin);
    return UCS_OK;
}

static ucs_status_t ucp_wireup_create(ucp_worker_h worker, const ucp_ep_params_t *params,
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
        return ucp_wireup_create_twin(worker, &address, ep_p);
    }
    ucp_peer_t *peer = ucp_peer_get(worker, peer_id, 0);
    if (peer == NULL) {
        return ucs_no_memory("an endpoint");
    }

    /* Take over the end that the peer has opened, unless it has left that empty. */
    for (;; ucp_peer_pass_key(worker, peer)) {
        ucp_ep_h ep = *ep_p = ucp_wireup_find(worker, peer_id, peer->next_key);
        if (ep == NULL) {
            ucs_status_t status = ucp_wireup_new_bound(worker, &address, peer->next_key, ep_p);
            if (status != UCS_OK) {
                return status;
            }
            break;
        }
        if (ep->holder < UCP_EP_OWNED &&
            (ep->stream.bytes > 0 || !(ep->heard_bye || ucp_ep_has_failed(ep)))) {
            break;
        }
    }
    ucp_peer_pass_key(worker, peer);
    return UCS_OK;
}

/* As in UCX, the handler's argument and the user data are one value, and the user data wins. */
void ucp_wireup_set_user_fields(ucp_ep_h ep, const ucp_ep_params_t *params)
{
    if (params->field_mask & UCP_EP_PARAM_FIELD_ERR_HANDLER) {
        ep->on_error = params->err_handler.cb;
        ep->user_data = params->err_handler.arg;
    }
    if (params->field_mask & UCP_EP_PARAM_FIELD_USER_DATA) {
        ep->user_data = params->user_data;
    }
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p)
{
    ucs_status_t status = UCS_ERR_INVALID_PARAM;
    ucp_ep_h ep;

    if (worker->is_inherited) {
        return ucp_inherit_refuse(worker);
    }

    ucp_worker_lock(worker);
    if (worker->is_dying) {
        ucs_error("cannot make an endpoint: worker %s is being destroyed", worker->name);
        status = UCS_ERR_CANCELED;
    } else if (params->field_mask & UCP_EP_PARAM_FIELD_CONN_REQUEST) {
        status = ucp_sockaddr_accept(worker, params->conn_request, &ep);
    } else if (params->field_mask & UCP_EP_PARAM_FIELD_SOCK_ADDR) {
        status = ucp_sockaddr_connect(worker, params, &ep);
    } else if (params->field_mask & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS) {
        status = ucp_wireup_create(worker, params, &ep);
    } else {
        ucs_error("an endpoint needs a worker address, a socket address or a connection request");
    }

    if (status == UCS_OK) {
        ep->holder = UCP_EP_OWNED;
        ucp_err_handling_mode_t mode = UCP_PARAM(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                                                 err_mode, UCP_ERR_HANDLING_MODE_NONE);
        ep->reports_resets = ep->sockaddrs != NULL || mode != UCP_ERR_HANDLING_MODE_NONE;
        ep->wants_failover = mode == UCP_ERR_HANDLING_MODE_FAILOVER;
        if (ep->wants_failover) {
            ucp_failover_start(ep);
        }
        ucp_name_entity(ep->name, UCP_PARAM(params, UCP_EP_PARAM_FIELD_NAME, name, NULL), ep);
        ucp_wireup_set_user_fields(ep, params);
        ucp_stream_note_readable(ep);
        *ep_p = ep;

        /* Whoever has asked to hear of the peer's end needs a connection to hear it by. */
        if (ep->state == UCP_EP_UNUSED && ep->reports_resets && ep->on_error != NULL) {
            ucp_wireup_greet(ep);
            ucp_ep_run_queue(ep, &ep->sends);
        }

        /* An end that is taken over may have news that there was nobody to tell. */
        if (ep->heard_bye || ucp_ep_has_failed(ep)) {
            ucp_ep_schedule(ep);
            ucp_wakeup_sleeper(worker);
        }
    }
    ucp_worker_unlock(worker);
    return status;
}

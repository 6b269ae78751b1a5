/*
 * The end of a connection, which lasts until neither side has a use for it. The side that closes
 * first says bye once its own requests are over. It goes on serving the other side, which then
 * takes the connection down.
 */
#include <ucp/connect/socket.h>

/* Limits the progress calls of a forced close, in case handlers keep sending. */
#define UCP_CLOSE_SELF_ROUNDS 4096

/* Ends the connection of an idle endpoint. Its next use makes a new one. */
static void ucp_connect_disconnect(ucp_ep_h ep)
{
    ucp_connection_t *connection = ucp_connection(ep);

    ucp_lanes_close(ep);
    ucp_connect_unbind(ep);
    ucp_ep_notify(ep, UCP_EP_ON_DISCONNECT);
    ucp_ep_set_state(ep, UCP_EP_UNUSED);
    ucp_channel_select(ep, false);
    connection->heard_bye = false;
    ep->lost_lanes = 0;

    /* The new key is random, so that it cannot collide with the counted key of another endpoint. */
    ep->peer->key = ucp_connect_random_key() & ~UCP_WIRE_KEY_SOCKADDR;
    ucs_hash_add(&ucp_connector(ep->worker)->connections, &connection->node,
                 connection->node.key[0], ep->peer->key);
}

/*
 * The program may keep a reply endpoint, and answer long after the peer has closed its own. That
 * makes a new connection, which must not overtake this one. So a round trip first shows that the
 * peer has read everything.
 */
static void ucp_connect_release(ucp_ep_h ep)
{
    if (!ucp_ep_is_open(ep) || ucp_connection(ep)->partner != NULL || ucp_ep_is_busy(ep)) {
        return;
    }
    if (ep->state == UCP_EP_RELEASING) {
        ucp_connect_disconnect(ep);
        return;
    }
    ucp_channel_round_trip(ep, NULL, NULL);
    if (!ucp_ep_has_failed(ep)) {
        ucp_ep_set_state(ep, UCP_EP_RELEASING);
    }
}

static unsigned ucp_connect_attend(ucp_ep_h ep)
{
    const ucp_connection_t *connection = ucp_connection(ep);
    bool is_closed = ep->holder >= UCP_EP_CLOSED;

    if (ucp_ep_has_failed(ep)) {
        return 0;
    }

    /* As in UCX, an endpoint made from a worker address outlives the peer's endpoint to us. */
    if (connection->heard_bye && ep->holder == UCP_EP_OWNED && connection->sockaddrs != NULL) {
        ucp_ep_fail(ep, UCS_ERR_CONNECTION_RESET, "the peer has closed its endpoint");
    }
    if (connection->heard_bye && ep->holder == UCP_EP_REPLY) {
        ucp_connect_release(ep);
    }
    if (!ucp_ep_is_unwanted(ep) || ep->requests > 0) {
        return 0;
    }

    /* In a loopback pair, the partner's bye may still be in our lane, and be lost with the lane. */
    bool is_drained = connection->partner == NULL || ucp_connection(connection->partner)->heard_bye;
    if ((connection->heard_bye && is_drained) || (is_closed && !ucp_ep_is_open(ep))) {
        ucp_ep_fail(ep, UCS_ERR_CANCELED, "it was closed");
    } else if (is_closed && ep->state != UCP_EP_BYE_SENT) {
        const uint64_t by_force = (ep->flags & UCP_EP_CLOSED_BY_FORCE) != 0;
        ucp_ep_set_state(ep, UCP_EP_BYE_SENT);
        ucp_channel_reply(ep, UCP_WIRE_BYE, &by_force, sizeof(by_force));
    }
    return 0;
}

static void ucp_connect_on_bye(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_connection(ep)->heard_bye = true;
    if (head->word != 0) {
        ucp_ep_fail(ep, UCS_ERR_CONNECTION_RESET, "the peer has closed its endpoint by force");
    }
    ucp_ep_schedule(ep);
}

/* A lane to our own worker may still buffer completed sends, which closing it would lose. */
static void ucp_connect_deliver_to_self(ucp_worker_h worker, ucp_ep_h ep)
{
    uct_ep_h lane = ep != NULL && ucp_ep_is_open(ep) ? ep->lanes[UCP_LANE_ORDERED] : NULL;

    if (lane == NULL || worker->in_progress || !ep->config->key.is_loopback) {
        return;
    }
    worker->in_progress = true;
    for (unsigned left = UCP_CLOSE_SELF_ROUNDS;
         left > 0 && uct_ep_flush(lane, 0, NULL) == UCS_ERR_NO_RESOURCE; left--) {
        uct_iface_progress(lane->iface);
    }
    worker->in_progress = false;
}

void ucp_connect_close(ucp_ep_h ep, bool by_force)
{
    ucp_connection_t *connection = ucp_connection(ep);

    if (by_force) {
        ep->flags |= UCP_EP_CLOSED_BY_FORCE;
        ucp_ep_set_fast_paths(ep, false);
        ep->may_copy = false;
        ucp_connect_deliver_to_self(ep->worker, ep);
        ucp_connect_deliver_to_self(ep->worker, connection->partner);
    }

    /*
     * If there is no request to cancel, a forced close sends a bye, and the peer breaks the
     * connection. What the peer has sent until then still arrives.
     */
    bool may_say_bye = ucp_ep_is_open(ep) && ep->requests == 0 &&
                       (connection->sockaddrs == NULL || connection->partner != NULL);
    if ((by_force && !may_say_bye) ||
        (ep->state == UCP_EP_CONNECTING && ucs_list_is_empty(&ep->sends))) {
        ucp_ep_fail(ep, UCS_ERR_CANCELED, "it was closed");
    }
    ucp_ep_schedule(ep);
}

void ucp_connect_await_abort(ucp_ep_h ep, ucp_request_t *request)
{
    ucp_request_ref(request);
    ucp_connection(ep)->closing = request;
}

static void ucp_connect_on_abort(ucp_ep_h ep)
{
    ucp_connection_t *connection = ucp_connection(ep);
    if (connection == NULL) {
        return;
    }

    ucp_ep_h partner = connection->partner;
    if (partner != NULL) {
        connection->partner = ucp_connection(partner)->partner = NULL;
        if (partner->lanes[UCP_LANE_ORDERED] != NULL) {
            uct_ext_ep_disown(partner->lanes[UCP_LANE_ORDERED]);
        }
        ucp_ep_fail(partner, UCS_ERR_CONNECTION_RESET, "its other end has gone");
    }
    if (connection->socket != NULL) {
        ucp_socket_close(connection->socket);
    }
    if (connection->closing != NULL) {
        ucp_request_unref(connection->closing, UCS_OK);
    }
}

static void ucp_connect_on_retire(ucp_ep_h ep)
{
    if (ep->config != NULL) {
        ucp_connect_unbind(ep);
    }
    free((void *)ucp_connect_sockaddrs(ep));
}

const struct sockaddr_storage *ucp_connect_sockaddrs(const ucp_ep_t *ep)
{
    return ucp_connection(ep) != NULL ? ucp_connection(ep)->sockaddrs : NULL;
}

static void ucp_connect_worker_init(ucp_worker_h worker)
{
    ucs_hash_init(&ucp_connector(worker)->connections);
    ucs_hash_init(&ucp_connector(worker)->peers);
    ucs_list_head_init(&ucp_connector(worker)->sockets);
}

static void ucp_connect_worker_cleanup(ucp_worker_h worker)
{
    ucp_sockets_cleanup(worker);
    ucs_hash_free_nodes(&ucp_connector(worker)->peers);
    ucs_hash_cleanup(&ucp_connector(worker)->connections);
}

/* A hello inside a replay message is ignored, since it has also been sent on its own. */
static void ucp_connect_on_late_hello(ucp_ep_h ep, const ucp_wire_head_t *head,
                                      ucp_payload_t payload)
{
}

const ucp_feature_t ucp_connect_feature = {
    .messages =
        UCP_MESSAGES({UCP_WIRE_HELLO, ucp_connect_on_late_hello, 0, .direct = ucp_connect_on_hello},
                     {UCP_WIRE_BYE, ucp_connect_on_bye, .head_length = sizeof(uint64_t)}),
    .worker_size = sizeof(ucp_connector_t),
    .worker_init = ucp_connect_worker_init,
    .worker_cleanup = ucp_connect_worker_cleanup,
    .worker_attend = ucp_sockets_attend,
    .ep_attend = ucp_connect_attend,
    .on_ep = {
        [UCP_EP_ON_ABORT] = ucp_connect_on_abort, [UCP_EP_ON_RETIRE] = ucp_connect_on_retire}};

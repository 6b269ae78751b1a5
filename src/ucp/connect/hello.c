/* Answering a hello, the first message on each lane that a peer opens. */
#include <ucp/connect/socket.h>

typedef struct {
    ucp_worker_h worker;
    ucp_lane_ends_t ends;
    ucp_wire_hello_t head;
    ucp_peer_address_t peer;
} ucp_hello_t;

/* Returns the endpoint's lane on which the hello has arrived, or UCP_NO_LANE. */
static ucp_lane_t ucp_hello_lane(const ucp_hello_t *hello, const ucp_ep_t *ep)
{
    for (ucp_lane_t lane = 0; ep != NULL && lane < ep->config->key.lane_count; lane++) {
        if (ucp_ep_iface(ep, lane)->handle == hello->ends.iface &&
            ep->config->key.lanes[lane].peer_resource == hello->ends.peer_resource) {
            return lane;
        }
    }
    return UCP_NO_LANE;
}

/* Binds our end: a new endpoint, or a server's that waits for this client. May return NULL. */
static ucp_ep_h ucp_hello_bind(const ucp_hello_t *hello, ucp_ep_h ep,
                               const ucp_lane_ends_t *ordered)
{
    if (hello->head.key & UCP_WIRE_KEY_SOCKADDR) {
        /* The server chose lanes only to check that it has some. The client's choice wins. */
        if (ep == NULL || ep->state != UCP_EP_CONNECTING) {
            return NULL;
        }
        ucp_connect_unbind(ep);
        ep->config = NULL;
    } else if ((ep = ucp_connect_new_ep(hello->worker)) == NULL) {
        return NULL;
    }

    ucs_status_t status = ucp_connect_bind(ep, &hello->peer, hello->head.key, ordered);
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
    /* If the two sides have chosen different ordered lanes, each keeps its own connection. */
    bool is_ours = ucp_hello_lane(hello, ep) == UCP_LANE_ORDERED;
    bool is_unused = is_ours && ep->state == UCP_EP_UNUSED;

    /* Our end has failed over to another lane. A second end would get the same messages again. */
    if (is_ours && !is_unused && ep->channel->fixed_lane == 0) {
        return;
    }
    if (!is_unused && (ep = ucp_hello_bind(hello, ep, &hello->ends)) == NULL) {
        return;
    }
    ep->peer->handles_errors = hello->head.handles_errors;
    ucp_channel_select(ep, hello->head.replays);
    if (ucp_channel_open(ep, ep)) {
        ucp_socket_on_hello(NULL, UCS_OK, ep);
        ucp_ep_schedule(ep); /* to open the fast paths, and run the requests that have waited */
    }
}

/* A side lane's hello may overtake the ordered lane's, which may even be lost. */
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

    ucp_lane_t lane = ucp_hello_lane(hello, ep);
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
    if (ucp_connect_is_over(hello->worker, peer_id, key)) {
        ucs_debug("refused a lane of a connection that has ended");
    } else if (lane_key & UCP_WIRE_KEY_SIDE) {
        ucp_hello_answer_side(hello, ep);
    } else {
        ucp_hello_answer(hello, ep);
    }
}

void ucp_connect_on_hello(void *owner, void *data, size_t length, uct_ep_h source, unsigned id)
{
    uct_ep_info_t lane = uct_ext_ep_query(source);
    ucp_hello_t hello = {.worker = lane.receiver_arg};
    size_t head_length = ucs_min(length, sizeof(hello.head));

    if (lane.is_claimed) {
        return; /* both sides have sent a hello at the same time */
    }

    /* In shared memory the peer could change its address after we have checked it. */
    void *address = malloc(length + 1);
    if (address != NULL) {
        memcpy(&hello.head, data, head_length);
        memcpy(address, (char *)data + head_length, length - head_length);
        hello.ends = (ucp_lane_ends_t){source->iface, hello.head.resource};
        ucp_hello_take(&hello, address, length - head_length, lane.key);
        free(address);
    } else {
        ucs_error("refused a connection: no memory for the peer's address");
    }
    if (!uct_ext_ep_query(source).is_claimed) {
        uct_ep_destroy(source);
    }
}

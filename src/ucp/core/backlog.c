#include <ucp/core/backlog.h>

#include <ucp/core/device.h>
#include <ucp/core/lane.h>

#include <string.h>

/* Nothing slows a peer's atomics down. If the GPU falls this far behind them, we wait for it. */
#define UCP_BACKLOG_MAX_BYTES (64UL << 20)

typedef struct {
    ucs_list_link_t link;
    const ucp_message_kind_t *kind;
    ucp_wire_head_t head;
    ucp_payload_t payload;
    uint64_t bytes[];
} ucp_kept_message_t;

/* It exists while the endpoint has UCP_EP_PAUSED. */
typedef struct ucp_backlog {
    ucs_list_link_t messages;
    size_t bytes; /* that those take */
    size_t pauses;
    uint64_t tag; /* 0 lets nothing join */
    uct_ep_h failed_lane;
    bool is_delivering;
} ucp_backlog_t;

void ucp_backlog_pause(ucp_request_t *request, uint64_t tag)
{
    ucp_ep_h ep = request->ep;

    if (ep->backlog == NULL) {
        ep->backlog = calloc(1, sizeof(*ep->backlog));
        if (ep->backlog == NULL) {
            ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to keep messages in order");
            return;
        }
        ucs_list_head_init(&ep->backlog->messages);
        ep->flags |= UCP_EP_PAUSED;
    }
    ep->backlog->tag = ep->backlog->pauses++ == 0 || ep->backlog->tag == tag ? tag : 0;
    request->flags |= UCP_REQUEST_PAUSES;
}

/* A body belongs to a message that has passed. */
static bool ucp_backlog_lets_pass(ucp_ep_h ep, const ucp_message_kind_t *kind,
                                  const ucp_wire_head_t *head)
{
    const ucp_backlog_t *backlog = ep->backlog;

    return backlog->pauses == 0 || kind->id == UCP_WIRE_BODY ||
           (backlog->tag != 0 && kind->pause_tag != NULL &&
            kind->pause_tag(ep, head) == backlog->tag);
}

bool ucp_backlog_keep(ucp_ep_h ep, const ucp_message_kind_t *kind, const ucp_wire_head_t *head,
                      ucp_payload_t payload)
{
    ucp_backlog_t *backlog = ep->backlog;

    /* A replay message is only an envelope, and the message inside it comes here too. */
    if (kind->id == UCP_WIRE_REPLAY ||
        (!backlog->is_delivering && ucs_list_is_empty(&backlog->messages) &&
         ucp_backlog_lets_pass(ep, kind, head))) {
        return false;
    }

    ucp_kept_message_t *message = malloc(sizeof(*message) + payload.length);
    if (message == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to keep a message");
        return true;
    }
    message->kind = kind;
    memcpy(&message->head, head, kind->head_length);
    message->payload = payload;
    message->payload.bytes = memcpy(message->bytes, payload.bytes, payload.length);
    ucs_list_add_tail(&backlog->messages, &message->link);
    backlog->bytes += sizeof(*message) + payload.length;
    while ((ep->flags & UCP_EP_PAUSED) && ep->backlog->bytes > UCP_BACKLOG_MAX_BYTES &&
           !ep->backlog->is_delivering && !ucp_device_is_idle(ep->worker)) {
        ucp_device_progress(ep->worker);
    }
    return true;
}

void ucp_backlog_keep_failure(ucp_ep_h ep, uct_ep_h lane)
{
    ep->backlog->failed_lane = ep->backlog->failed_lane ?: lane;
}

/* An endpoint that has failed meanwhile drops its messages. */
static void ucp_backlog_deliver(ucp_ep_h ep)
{
    ucs_list_link_t *messages = &ep->backlog->messages;

    while (!ucs_list_is_empty(messages)) {
        ucp_kept_message_t *message = ucs_list_extract_head(messages, ucp_kept_message_t, link);
        if (ucp_ep_is_open(ep) && !ucp_backlog_lets_pass(ep, message->kind, &message->head)) {
            ucs_list_add_head(messages, &message->link);
            return;
        }
        ep->backlog->bytes -= sizeof(*message) + message->payload.length;
        if (ucp_ep_is_open(ep)) {
            message->kind->handle(ep, &message->head, message->payload);
        }
        free(message);
    }
}

void ucp_backlog_resume(ucp_ep_h ep, const ucp_request_t *request)
{
    ucp_backlog_t *backlog = ep->backlog;

    if (!(request->flags & UCP_REQUEST_PAUSES) || --backlog->pauses > 0 || backlog->is_delivering) {
        return;
    }
    backlog->is_delivering = true;
    ucp_backlog_deliver(ep);
    backlog->is_delivering = false;
    if (backlog->pauses > 0) {
        return;
    }

    ep->backlog = NULL;
    ep->flags &= ~UCP_EP_PAUSED;
    if (backlog->failed_lane != NULL && ucp_ep_is_open(ep)) {
        ucp_lane_fail_ep(ep, backlog->failed_lane);
    }
    free(backlog);
}

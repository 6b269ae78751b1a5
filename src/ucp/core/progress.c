/* Progress: polling the transports, dispatching what arrives, and attending to busy endpoints. */
#include <ucp/core/queue.h>

#include <ucp/core/backlog.h>
#include <ucp/core/lane.h>

void ucp_ep_deliver(ucp_ep_h ep, uint64_t id, ucp_payload_t message)
{
    const ucp_message_kind_t *kind = id < UCT_AM_ID_MAX ? ep->worker->messages[id] : NULL;
    ucp_wire_head_t head;

    if (ucs_unlikely(kind == NULL || message.length < kind->head_length)) {
        ucp_ep_fail_protocol(ep, "a message that is too short or of no known kind");
        return;
    }
    if (ucs_unlikely(message.lane != UCP_LANE_ORDERED) && kind->lanes != UCP_ON_ANY_LANE &&
        (kind->lanes != UCP_ON_BYTE_STREAMS ||
         !ucp_ep_iface(ep, message.lane)->info.is_byte_stream)) {
        ucp_ep_fail_protocol(ep, "a message on the wrong lane");
        return;
    }

    /* In shared memory the peer could change a head after we have checked it. */
    ucs_copy_small(&head, message.bytes, ucs_min(kind->head_length, sizeof(head)));
    ucp_payload_skip(&message, kind->head_length);
    if (ucs_likely(!(ep->flags & UCP_EP_PAUSED)) || !ucp_backlog_keep(ep, kind, &head, message)) {
        kind->handle(ep, &head, message);
    }
}

void ucp_dispatch(void *owner, void *data, size_t length, uct_ep_h source, unsigned id)
{
    /* Other messages are the last ones of a connection that we have given up. */
    if (ucs_likely(owner != NULL && ucp_ep_is_open(owner))) {
        ucp_ep_deliver(owner, id, (ucp_payload_t){data, length, ucp_lane_of(owner, source)});
    }
}

static UCS_F_NOINLINE unsigned ucp_worker_attend(ucp_worker_h worker)
{
    unsigned count = 0;

    ucp_for_each_feature (feature, worker) {
        count += (*feature)->worker_attend != NULL ? (*feature)->worker_attend(worker) : 0;
    }

    /* Both lists may grow meanwhile. What is added waits for the next call. */
    for (size_t left = ucs_list_length(&worker->deferred); left > 0; left--, count++) {
        ucp_request_unref(ucs_list_extract_head(&worker->deferred, ucp_request_t, link), UCS_OK);
    }
    for (size_t left = ucs_list_length(&worker->busy_eps); left > 0; left--) {
        ucp_ep_h ep = ucs_list_extract_head(&worker->busy_eps, ucp_ep_t, busy_link);
        ep->flags &= ~UCP_EP_SCHEDULED;
        worker->attended_ep = ep;
        count += ucp_ep_attend(ep);
    }
    worker->attended_ep = NULL;
    return count;
}

/* In a forked child, progress only completes requests with their errors. */
static __attribute__((cold)) unsigned ucp_inherit_progress(ucp_worker_h worker)
{
    if (worker->inherited.in_progress || worker->is_dying) {
        return 0;
    }
    worker->inherited.in_progress = true;
    ucp_inherit_refuse(worker);
    unsigned count = ucp_device_progress(worker) + ucp_worker_attend(worker);
    worker->inherited.in_progress = false;
    return count;
}

unsigned ucp_worker_progress(ucp_worker_h worker)
{
    unsigned count = 0;

    ucp_worker_lock(worker);
    if (ucs_likely(!worker->in_progress)) {
        worker->in_progress = true;
        count = uct_worker_progress(worker->uct);
        if (ucs_unlikely(!ucs_list_is_empty(&worker->busy_eps) ||
                         !ucs_list_is_empty(&worker->deferred) ||
                         ucs_watch_is_raised(&worker->sockets))) {
            count += ucp_worker_attend(worker);
        }
        worker->in_progress = false;
    } else if (worker->is_inherited) {
        count = ucp_inherit_progress(worker);
    }
    ucp_worker_unlock(worker);
    return count;
}

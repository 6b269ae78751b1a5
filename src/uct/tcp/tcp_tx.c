/*
 * Sending. Every send is appended to the endpoint's queue. The queue is written at once, unless the
 * send is batched so that a burst takes one system call. A batch is written by the next progress
 * call, or else by the async thread. While the kernel has taken only a part of the queue, the
 * endpoint is blocked and refuses new sends.
 */
#include <uct/tcp/tcp_queue.h>

#define UCT_TCP_MAX_BATCHED (17 * 1024) /* above this, the copy costs more than a batch saves */
#define UCT_TCP_MAX_COPIED  2048        /* above this, a copy costs more than an iovec */

/*
 * A batched send needs a progress call to complete, which a program that sends only a few messages
 * may not expect. So batching begins only after BURST_SENDS sends have each followed another within
 * GAP_NS. The count restarts after a pause of PAUSE_NS. A program that was in a burst before the
 * pause is likely to start another, and needs only RESUME_SENDS.
 */
#define UCT_TCP_BURST_SENDS    128
#define UCT_TCP_RESUME_SENDS   16
#define UCT_TCP_BURST_GAP_NS   (50 * UCS_NSEC_PER_USEC)
#define UCT_TCP_BURST_PAUSE_NS (50 * UCS_NSEC_PER_MSEC)

/*
 * Updates the endpoint's state from the result of the latest write, which either thread has made.
 */
void uct_tcp_ep_sync_with_queue(uct_tcp_ep_t *ep)
{
    const uct_tcp_queue_t *queue = ep->queue;

    if (queue == NULL) {
        return;
    }
    if (ucs_unlikely(ep->tx->connecting) && ep->written > 0) {
        ep->tx->connecting = false;
    }
    if (ucs_unlikely(queue->error != 0) && ep->error == 0) {
        /* The receive path reports the failure, after delivering what has arrived. */
        ep->error = queue->error;
        shutdown(ep->tx->fd, SHUT_RDWR);
    }
    if (ucs_unlikely(ep->blocked != (queue->is_stuck || ep->error != 0))) {
        ep->blocked = !ep->blocked;
        uct_tcp_socket_watch(uct_tcp_ep_iface(ep), ep->tx);
    }
}

/* Has the next progress call visit the queue if it has work to do, and releases an empty queue. */
void uct_tcp_ep_schedule_or_release_queue(uct_tcp_ep_t *ep)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);
    uct_tcp_queue_t *queue = ep->queue;
    bool has_bytes = uct_tcp_queue_has_bytes(queue);

    if (ep->is_due) {
        return;
    }
    uct_tcp_ep_sync_with_queue(ep);
    if ((queue->comp_count > 0 && queue->comps[0].end <= ep->written) ||
        (has_bytes && !ep->blocked)) {
        ep->is_due = true;
        ucs_list_add_tail(&iface->due, &ep->due_link);
    } else if (!has_bytes) {
        uct_tcp_queue_detach(queue);
        uct_tcp_queue_release(iface, queue);
    }
}

/* Writes as much of the queue as the kernel takes. Returns whether it took any. */
static bool uct_tcp_ep_write(uct_tcp_ep_t *ep)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    bool has_written = uct_tcp_queue_write(ep->queue);
    uct_tcp_ep_sync_with_queue(ep);
    if (has_written) {
        ucs_time_t now_ns = ucs_time_now_ns();
        if (now_ns - iface->written_ns > UCT_TCP_BURST_PAUSE_NS) {
            bool was_in_burst = iface->burst_sends == UCT_TCP_BURST_SENDS;
            iface->burst_sends = was_in_burst ? UCT_TCP_BURST_SENDS - UCT_TCP_RESUME_SENDS : 0;
        }
        iface->written_ns = now_ns;
    }
    return has_written;
}

/* Retries the write of a blocked endpoint. Returns 1 if anything came of it. */
unsigned uct_tcp_ep_resume(uct_tcp_ep_t *ep)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    if (ep->error != 0) {
        return 0;
    }
    pthread_mutex_lock(&iface->tx_lock);
    ep->queue->worker_has_tried = true;
    bool has_advanced = uct_tcp_ep_write(ep) || !ep->blocked;
    uct_tcp_ep_schedule_or_release_queue(ep);
    pthread_mutex_unlock(&iface->tx_lock);
    return has_advanced;
}

bool uct_tcp_ep_can_send(uct_base_ep_t *ep)
{
    return !((uct_tcp_ep_t *)ep)->blocked;
}

/* Writes any batch. UCS_OK means that the kernel has taken the whole queue. */
ucs_status_t uct_tcp_ep_drain(uct_tcp_ep_t *ep)
{
    if (ep->queue != NULL) {
        if (!ep->queue->is_stuck) {
            uct_tcp_ep_write(ep);
        }
        uct_tcp_ep_sync_with_queue(ep);
        uct_tcp_ep_schedule_or_release_queue(ep);
    }

    /* Test the queue, not `blocked`: a connection may have ended after taking everything. */
    if (ep->queue != NULL && uct_tcp_queue_has_bytes(ep->queue)) {
        ep->queue->has_refused = true;
        return uct_base_ep_starve(&ep->super);
    }
    return UCS_OK;
}

static ucs_status_t uct_tcp_ep_take_queue(uct_tcp_ep_t *ep)
{
    uct_tcp_hello_t hello;

    if (ucs_likely(ep->tx != NULL)) {
        return uct_tcp_queue_take(ep);
    }
    if (uct_tcp_ep_start_connect(ep, &hello) != UCS_OK || uct_tcp_queue_take(ep) != UCS_OK) {
        return ep->super.status;
    }
    memcpy(ep->queue->bytes, &hello, sizeof(hello));
    ep->queue->iov[0].iov_len = sizeof(hello);
    return UCS_OK;
}

/* During a connect, sends that have a completion may queue behind the hello, and leave with it. */
static bool uct_tcp_ep_may_await_connect(const uct_tcp_ep_t *ep)
{
    return ep->error == 0 && ep->tx->connecting && ep->queue->count == 1 &&
           ep->queue->iov[0].iov_len < UCT_TCP_BATCH_BYTES;
}

static UCS_F_NOINLINE ucs_status_t uct_tcp_ep_check_room(uct_tcp_ep_t *ep, bool has_comp)
{
    uct_tcp_ep_sync_with_queue(ep);
    if (!ep->blocked || (has_comp && uct_tcp_ep_may_await_connect(ep))) {
        return UCS_OK;
    }
    if (ep->queue != NULL) {
        ep->queue->has_refused = true;
    }
    return uct_base_ep_starve(&ep->super);
}

/* After UCS_OK the queue has room for any one send. The caller holds tx_lock. */
UCS_INLINE ucs_status_t uct_tcp_ep_make_room(uct_tcp_ep_t *ep, bool has_comp)
{
    uct_tcp_queue_t *queue = ep->queue;

    if (ucs_unlikely(ep->blocked || (queue != NULL && queue->is_stuck))) {
        ucs_status_t status = uct_tcp_ep_check_room(ep, has_comp);
        if (status != UCS_OK) {
            return status;
        }
    }
    if (queue == NULL) {
        return uct_tcp_ep_take_queue(ep);
    }
    return ucs_likely(queue->comp_count < queue->comp_capacity) ? UCS_OK
                                                                : uct_tcp_queue_grow(queue);
}

/* The first step of every send. On UCS_OK tx_lock is held, until uct_tcp_ep_submit(). */
UCS_INLINE ucs_status_t uct_tcp_ep_reserve(uct_tcp_ep_t *ep, uint8_t id, size_t length,
                                           bool has_comp)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_base_ep_refuse("active message id", id, UCT_AM_ID_MAX - 1);
    }
    if (ucs_unlikely(length > UCT_TCP_MAX_MESSAGE)) {
        return uct_base_ep_refuse("active message length", length, UCT_TCP_MAX_MESSAGE);
    }
    if (ucs_unlikely(ep->super.gate != UCS_OK)) {
        return ep->super.gate;
    }

    pthread_mutex_lock(&iface->tx_lock);
    ucs_status_t status = uct_tcp_ep_make_room(ep, has_comp);
    if (ucs_unlikely(status != UCS_OK)) {
        pthread_mutex_unlock(&iface->tx_lock);
    }
    return status;
}

/* Writes or batches what has been appended. UCS_OK means that the send is already complete. */
static ucs_status_t uct_tcp_ep_dispatch(uct_tcp_ep_t *ep, uct_completion_t *comp, bool batch)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);
    uct_tcp_queue_t *queue = ep->queue;
    const uint64_t end = uct_tcp_queue_end_position(queue);

    if (!batch || queue->iov[0].iov_len >= UCT_TCP_BATCH_BYTES) {
        uct_tcp_ep_write(ep);
        uct_tcp_socket_touch(iface, ep->blocked ? ep->tx : ep->rx);
    }

    /*
     * A send from a callback completes at once: the callback cannot wait for a completion, and
     * progress writes the queue before it returns.
     */
    bool has_bytes = uct_tcp_queue_has_bytes(queue);
    bool is_done = !has_bytes || (!ep->blocked && iface->super.in_progress);
    if (comp != NULL && (!is_done || queue->comp_count > 0)) {
        queue->comps[queue->comp_count++] = (uct_tcp_comp_t){comp, end};
        is_done = false;
    }
    if (has_bytes) {
        queue->has_completed_sends |= is_done;
        uct_tcp_queue_set_alarm(iface, !ep->blocked || !iface->super.in_progress);
    }
    uct_tcp_ep_schedule_or_release_queue(ep);
    return is_done ? UCS_OK : UCS_INPROGRESS;
}

/* The last step of every send. It unlocks tx_lock. */
UCS_INLINE ucs_status_t uct_tcp_ep_submit(uct_tcp_ep_t *ep, uct_completion_t *comp, bool batch)
{
    ucs_status_t status = uct_tcp_ep_dispatch(ep, comp, batch);

    pthread_mutex_unlock(&uct_tcp_ep_iface(ep)->tx_lock);
    return status;
}

/* Ends a send that has no completion. Its data has been copied, so its caller sees it as done. */
static ucs_status_t uct_tcp_ep_submit_copied(uct_tcp_ep_t *ep)
{
    ep->queue->has_completed_sends = true;
    uct_tcp_ep_submit(ep, NULL, false);
    return UCS_OK;
}

/* Sends a frame with no payload, unless the connection has ended. The queue must not be stuck. */
ucs_status_t uct_tcp_ep_send_word(uct_tcp_ep_t *ep, uct_tcp_frame_t frame)
{
    if (ep->error == 0 && uct_tcp_ep_make_room(ep, false) == UCS_OK) {
        uct_tcp_queue_append(ep->queue, frame, 0);
        uct_tcp_ep_dispatch(ep, NULL, false);
    }
    return ep->super.status;
}

/* Connects, and sends only the hello. The socket is connected once the kernel has taken that. */
ucs_status_t uct_tcp_ep_connect(uct_base_ep_t *base_ep)
{
    uct_tcp_ep_t *ep = (uct_tcp_ep_t *)base_ep;
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    pthread_mutex_lock(&iface->tx_lock);
    if (base_ep->status == UCS_OK && ep->tx == NULL && uct_tcp_ep_take_queue(ep) == UCS_OK) {
        uct_tcp_ep_dispatch(ep, NULL, false);
    }
    pthread_mutex_unlock(&iface->tx_lock);
    return base_ep->status == UCS_OK && ep->tx->connecting ? uct_base_ep_starve(base_ep)
                                                           : base_ep->status;
}

/* Counts a send, and returns whether it is part of a burst that is worth batching. */
UCS_INLINE bool uct_tcp_ep_is_in_burst(uct_tcp_ep_t *ep)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);
    bool follows_another = ep->round == iface->round;

    ep->round = iface->round;
    if (!follows_another || !iface->settings.batch || iface->armed) {
        return false;
    }
    if (uct_tcp_queue_has_bytes(ep->queue)) {
        return !ep->tx->connecting;
    }
    if (ucs_time_now_ns() - iface->written_ns > UCT_TCP_BURST_GAP_NS) {
        return false;
    }
    if (iface->burst_sends < UCT_TCP_BURST_SENDS) {
        iface->burst_sends++;
        return false;
    }
    return true;
}

UCS_INLINE void uct_tcp_queue_copy(uct_tcp_queue_t *queue, uint8_t id, const void *header,
                                   size_t header_length, const uct_iov_t *iov, size_t count,
                                   size_t length)
{
    char *place = uct_tcp_queue_append(queue, uct_tcp_frame(id, length), length);

    if (header_length > 0) {
        memcpy(place, header, header_length);
    }
    uct_iov_gather(place + header_length, iov, count);
}

/* Sends `length` bytes in all as one message, which is batched if it is small and in a burst. */
UCS_INLINE ucs_status_t uct_tcp_ep_send_message(uct_tcp_ep_t *ep, uint8_t id, const void *header,
                                                size_t header_length, const uct_iov_t *iov,
                                                size_t count, size_t length, uct_completion_t *comp)
{
    static const char padding[UCT_TCP_ALIGN];

    ucs_status_t status = uct_tcp_ep_reserve(ep, id, length, comp != NULL);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    uct_tcp_queue_t *queue = ep->queue;
    bool batch = uct_tcp_ep_is_in_burst(ep) && length <= UCT_TCP_MAX_BATCHED && comp != NULL;
    if (batch || length <= UCT_TCP_MAX_COPIED || ep->tx->connecting) {
        uct_tcp_queue_copy(queue, id, header, header_length, iov, count, length);
        return uct_tcp_ep_submit(ep, comp, batch);
    }

    char *place = uct_tcp_queue_append(queue, uct_tcp_frame(id, length), 0);
    if (header_length > 0) {
        memcpy(place, header, header_length);
        queue->iov[0].iov_len += header_length;
    }
    for (size_t i = 0; i < count; i++) {
        uct_tcp_queue_refer(queue, iov[i].buffer, uct_iov_length(&iov[i]));
    }
    uct_tcp_queue_refer(queue, padding, -length % UCT_TCP_ALIGN);
    return uct_tcp_ep_submit(ep, comp, false);
}

static ucs_status_t uct_tcp_ep_send_copied(uct_tcp_ep_t *ep, uint8_t id, const void *header,
                                           size_t header_length, const uct_iov_t *iov, size_t count)
{
    size_t length = header_length + uct_iov_total_length(iov, count);

    ucs_status_t status = uct_tcp_ep_reserve(ep, id, length, false);
    if (status != UCS_OK) {
        return status;
    }
    uct_tcp_queue_copy(ep->queue, id, header, header_length, iov, count, length);
    return uct_tcp_ep_submit_copied(ep);
}

ucs_status_t uct_tcp_ep_am_short(uct_ep_h ep, uint8_t id, uint64_t header, const void *payload,
                                 unsigned length)
{
    const uct_iov_t iov = {.buffer = (void *)payload, .length = length, .count = 1};

    return uct_tcp_ep_send_copied((uct_tcp_ep_t *)ep, id, &header, sizeof(header), &iov, 1);
}

ucs_status_t uct_tcp_ep_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov, size_t count)
{
    return uct_tcp_ep_send_copied((uct_tcp_ep_t *)ep, id, NULL, 0, iov, count);
}

ssize_t uct_tcp_ep_am_bcopy(uct_ep_h tl_ep, uint8_t id, uct_pack_callback_t pack, void *arg,
                            unsigned flags)
{
    uct_tcp_ep_t *ep = (uct_tcp_ep_t *)tl_ep;

    ucs_status_t status = uct_tcp_ep_reserve(ep, id, 0, false);
    if (status != UCS_OK) {
        return status;
    }

    char *start = uct_tcp_queue_end(ep->queue);
    size_t length = pack(start + sizeof(uct_tcp_frame_t), arg);
    if (length > UCT_TCP_MAX_MESSAGE) {
        uct_tcp_ep_submit(ep, NULL, false);
        return uct_base_ep_refuse("packed length", length, UCT_TCP_MAX_MESSAGE);
    }

    char *payload = uct_tcp_queue_append(ep->queue, uct_tcp_frame(id, length), 0);
    memset(payload + length, 0, -length % UCT_TCP_ALIGN);
    ep->queue->iov[0].iov_len += ucs_align_up(length, UCT_TCP_ALIGN);
    uct_tcp_ep_submit_copied(ep);
    return length;
}

ucs_status_t uct_tcp_ep_am_zcopy(uct_ep_h ep, uint8_t id, const void *header,
                                 unsigned header_length, const uct_iov_t *iov, size_t count,
                                 unsigned flags, uct_completion_t *comp)
{
    if (count > UCT_TCP_MAX_IOV) {
        return uct_base_ep_refuse("number of buffers", count, UCT_TCP_MAX_IOV);
    }
    return uct_tcp_ep_send_message((uct_tcp_ep_t *)ep, id, header, header_length, iov, count,
                                   header_length + uct_iov_total_length(iov, count), comp);
}

ucs_status_t uct_tcp_ep_send(uct_ep_h tl_ep, uint8_t id, const void *header, size_t header_length,
                             const void *body, size_t body_length, uct_completion_t *comp)
{
    uct_tcp_ep_t *ep = (uct_tcp_ep_t *)tl_ep;
    const uct_iov_t iov = {.buffer = (void *)body, .length = body_length, .count = 1};

    if (ucs_unlikely(body_length > UCT_TCP_MAX_BODY)) {
        return uct_base_ep_refuse("message length", body_length, UCT_TCP_MAX_BODY);
    }
    if (header_length + body_length <= UCT_TCP_MAX_MESSAGE) {
        return uct_tcp_ep_send_message(ep, id, header, header_length, &iov, 1,
                                       header_length + body_length, comp);
    }

    ucs_status_t status = uct_tcp_ep_reserve(ep, id, header_length, comp != NULL);
    if (status != UCS_OK) {
        return status;
    }
    ep->round = uct_tcp_ep_iface(ep)->round;
    uct_tcp_queue_copy(ep->queue, id, header, header_length, NULL, 0, header_length);
    uct_tcp_queue_append(ep->queue, uct_tcp_frame(UCT_TCP_FRAME_BODY, body_length), 0);
    uct_tcp_queue_refer(ep->queue, body, body_length);
    return uct_tcp_ep_submit(ep, comp, false);
}

void uct_tcp_iface_send_batches(uct_tcp_iface_t *iface)
{
    uct_tcp_ep_t *ep;

    if (ucs_list_is_empty(&iface->due)) {
        return;
    }
    pthread_mutex_lock(&iface->tx_lock);
    ucs_list_for_each (ep, &iface->due, due_link) {
        if (!ep->blocked && ep->super.status == UCS_OK) {
            uct_tcp_ep_write(ep);
        }
    }
    pthread_mutex_unlock(&iface->tx_lock);
}

/*
 * Runs the completions that are due. Those of sends made by the callbacks wait for the next call.
 */
static size_t uct_tcp_ep_complete(uct_tcp_ep_t *ep)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);
    uct_tcp_queue_t *queue = ep->queue;
    size_t count = 0;

    pthread_mutex_lock(&iface->tx_lock);
    const uint64_t written = ep->written;
    pthread_mutex_unlock(&iface->tx_lock);
    for (; count < queue->comp_count && queue->comps[count].end <= written; count++) {
        uct_completion_finish(queue->comps[count].comp, UCS_OK);
    }
    queue->comp_count -= count;
    memmove(queue->comps, queue->comps + count, queue->comp_count * sizeof(*queue->comps));

    pthread_mutex_lock(&iface->tx_lock);
    ep->is_due = false;
    uct_tcp_ep_schedule_or_release_queue(ep);
    pthread_mutex_unlock(&iface->tx_lock);
    return count;
}

unsigned uct_tcp_iface_complete(uct_tcp_iface_t *iface)
{
    UCS_LIST_HEAD(due);
    unsigned total = 0;

    ucs_list_splice_tail(&due, &iface->due);
    ucs_list_head_init(&iface->due);
    while (!ucs_list_is_empty(&due)) {
        total += uct_tcp_ep_complete(ucs_list_extract_head(&due, uct_tcp_ep_t, due_link));
    }

    /* A program that waits for each send in turn gains nothing from batching. */
    if (total == 1) {
        iface->burst_sends = 0;
    }
    return total;
}

/* Takes the queue and the sockets from the endpoint, after writing any batch. */
static void uct_tcp_ep_shut_down(uct_tcp_ep_t *ep)
{
    uct_tcp_queue_t *queue = ep->queue;
    bool is_abandoned = ep->super.status != UCS_ERR_CANCELED;
    struct iovec unsent = {0};

    if (queue != NULL) {
        uct_tcp_queue_write(queue);
        if (queue->has_completed_sends && queue->first == 0) {
            unsent = queue->iov[0];
        }
        is_abandoned |= uct_tcp_queue_has_unfinished_sends(queue);
        uct_tcp_queue_detach(queue);
    }
    if (ep->is_due) {
        ucs_list_del(&ep->due_link);
    }
    uct_tcp_ep_disconnect(ep, unsent.iov_base, unsent.iov_len, is_abandoned);
}

void uct_tcp_ep_stop(uct_base_ep_t *base_ep)
{
    uct_tcp_ep_t *ep = (uct_tcp_ep_t *)base_ep;
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);
    uct_tcp_queue_t *queue = ep->queue;
    const ucs_status_t status = base_ep->status;
    UCS_LIST_HEAD(flushes);

    uct_tcp_ep_take_flushes(ep, &flushes);
    pthread_mutex_lock(&iface->tx_lock);
    uct_tcp_ep_shut_down(ep);
    const uint64_t written = ep->written;
    pthread_mutex_unlock(&iface->tx_lock);
    uct_tcp_iface_free_closed(iface);

    /* The completions run last, since a callback may destroy the endpoint. */
    if (queue != NULL) {
        for (size_t i = 0; i < queue->comp_count; i++) {
            uct_completion_finish(queue->comps[i].comp,
                                  queue->comps[i].end <= written ? UCS_OK : status);
        }
        uct_tcp_queue_release(iface, queue);
    }
    uct_tcp_finish_flushes(&flushes);
}

/*
 * Sending. Every send is appended to the endpoint's queue, which is then written at once, or held
 * so that a burst leaves in one system call. What is held leaves at the next progress call, or
 * else from the async thread. While the kernel has not taken all that it was offered, the endpoint
 * is blocked and takes no more.
 */
#include <uct/tcp/tcp_queue.h>

#define UCT_TCP_MAX_BATCHED (17 * 1024) /* above this, a copy costs more than a batch saves */
#define UCT_TCP_MAX_COPIED  2048        /* and above this, more than gathering in the kernel */

/*
 * A held send needs a progress call to complete, which a program that sends only a few may not
 * expect. So holding begins only after this many sends have each followed another within the gap,
 * and the count starts again after a pause. A program that was in a burst before the pause is
 * likely to go on with another, and needs fewer.
 */
#define UCT_TCP_BURST_SENDS    128
#define UCT_TCP_RESUME_SENDS   16
#define UCT_TCP_BURST_GAP_NS   (50 * UCS_NSEC_PER_USEC)
#define UCT_TCP_BURST_PAUSE_NS (50 * UCS_NSEC_PER_MSEC)

/* Brings the endpoint's state into line with what either thread has written of its queue. */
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
        /* The reader finds the end, and reports it behind whatever has arrived. */
        ep->error = queue->error;
        shutdown(ep->tx->fd, SHUT_RDWR);
    }
    if (ucs_unlikely(ep->blocked != (queue->is_stuck || ep->error != 0))) {
        ep->blocked = !ep->blocked;
        uct_tcp_socket_watch(uct_tcp_ep_iface(ep), ep->tx);
    }
}

/* Gives back a queue that is empty, or sees that progress comes for what it can do. */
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

/* Offers the whole queue to the kernel. Returns whether it took any. */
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

/* Tries a blocked endpoint again. */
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

/* Writes what is held. UCS_OK means that the kernel has everything. */
ucs_status_t uct_tcp_ep_drain(uct_tcp_ep_t *ep)
{
    if (ep->queue != NULL) {
        if (!ep->queue->is_stuck) {
            uct_tcp_ep_write(ep);
        }
        uct_tcp_ep_sync_with_queue(ep);
        uct_tcp_ep_schedule_or_release_queue(ep);
    }

    /* A connection that has ended may well have delivered everything first. */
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

/* Sends that can wait for a completion gather behind the greeting, and leave along with it. */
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

/* How every send starts. After UCS_OK it holds tx_lock, which uct_tcp_ep_submit() drops. */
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

/* Writes or holds what has been appended. UCS_OK means that no completion is needed for it. */
static ucs_status_t uct_tcp_ep_dispatch(uct_tcp_ep_t *ep, uct_completion_t *comp, bool batch)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);
    uct_tcp_queue_t *queue = ep->queue;
    const uint64_t end = uct_tcp_queue_end_position(queue);

    if (!batch || queue->iov[0].iov_len >= UCT_TCP_BATCH_BYTES) {
        uct_tcp_ep_write(ep);
        uct_tcp_socket_touch(iface, ep->blocked ? ep->tx : ep->rx);
    }

    /* A callback cannot wait for a completion, and progress writes the queue before it returns. */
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

/* How every send ends. */
UCS_INLINE ucs_status_t uct_tcp_ep_submit(uct_tcp_ep_t *ep, uct_completion_t *comp, bool batch)
{
    ucs_status_t status = uct_tcp_ep_dispatch(ep, comp, batch);

    pthread_mutex_unlock(&uct_tcp_ep_iface(ep)->tx_lock);
    return status;
}

/* For a send that is complete as far as its caller can tell. */
static ucs_status_t uct_tcp_ep_submit_copied(uct_tcp_ep_t *ep)
{
    ep->queue->has_completed_sends = true;
    uct_tcp_ep_submit(ep, NULL, false);
    return UCS_OK;
}

/* Sends a frame with no bytes, unless the connection has ended. Nothing is stuck in the queue. */
ucs_status_t uct_tcp_ep_send_word(uct_tcp_ep_t *ep, uct_tcp_frame_t frame)
{
    if (ep->error == 0 && uct_tcp_ep_make_room(ep, false) == UCS_OK) {
        uct_tcp_queue_append(ep->queue, frame, 0);
        uct_tcp_ep_dispatch(ep, NULL, false);
    }
    return ep->super.status;
}

/* The greeting goes by itself. A socket that has taken it is connected. */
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

/* Notes a send, and says whether it is part of a burst that is worth gathering. */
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

/* Sends `length` bytes in all as one message, and holds it if it is small and in a burst. */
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

/* Runs the completions that are due now. Those that the callbacks cause wait for the next call. */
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

    /* A program that waits for each send in turn gains nothing from holding. */
    if (total == 1) {
        iface->burst_sends = 0;
    }
    return total;
}

/* Takes the endpoint's queue and sockets from it. What is held is written first. */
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

    /* Last, since a callback may destroy the endpoint. */
    if (queue != NULL) {
        for (size_t i = 0; i < queue->comp_count; i++) {
            uct_completion_finish(queue->comps[i].comp,
                                  queue->comps[i].end <= written ? UCS_OK : status);
        }
        uct_tcp_queue_release(iface, queue);
    }
    uct_tcp_finish_flushes(&flushes);
}

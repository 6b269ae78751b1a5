/*
 * Sending. Every send is appended to the endpoint's queue, which is then written at once, or held
 * so that a burst leaves in one system call. A queue is a run of copied frames, and perhaps the
 * caller's buffers of one last send. While the kernel has not taken all of that, the endpoint is
 * blocked and takes no more.
 */
#include <uct/tcp/tcp.h>

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>

#define UCT_TCP_BATCH_BYTES (56 * 1024) /* with one more small frame, a segment of full size */
#define UCT_TCP_BATCH_SENDS 512
#define UCT_TCP_MAX_HELD    (17 * 1024) /* above this, a copy costs more than a batch saves */
#define UCT_TCP_MAX_COPIED  2048        /* and above this, more than gathering in the kernel */

#define UCT_TCP_PACED_BODY   (1024 * 1024)
#define UCT_TCP_PACED_UNSENT (64 * 1024)

struct uct_tcp_queue {
    /* The first is the copied run, and the last may be padding. Those before `first` are sent. */
    struct iovec iov[1 + UCT_TCP_MAX_IOV + 1];
    unsigned first;
    unsigned count;
    bool is_owed; /* the copied run holds a send that was reported complete */
    unsigned comp_count;
    unsigned comps_sent; /* so many of them are for sends that the kernel has */
    uct_completion_t *comps[UCT_TCP_BATCH_SENDS];
    char bytes[UCT_TCP_BATCH_BYTES + UCT_TCP_MAX_MESSAGE + 2 * sizeof(uct_tcp_frame_t)];
};

static void uct_tcp_queue_rewind(uct_tcp_queue_t *queue)
{
    queue->iov[0] = (struct iovec){queue->bytes, 0};
    queue->first = 0;
    queue->count = 1;
    queue->is_owed = false;
}

UCS_INLINE char *uct_tcp_queue_end(uct_tcp_queue_t *queue)
{
    return queue->bytes + queue->iov[0].iov_len;
}

/* Appends a frame word and room for `length` bytes, which it returns. The padding is zeros. */
UCS_INLINE char *uct_tcp_queue_append(uct_tcp_queue_t *queue, uct_tcp_frame_t frame, size_t length)
{
    char *start = uct_tcp_queue_end(queue);
    size_t size = uct_tcp_frame_size(length);

    memset(start + size - UCT_TCP_ALIGN, 0, UCT_TCP_ALIGN);
    queue->iov[0].iov_len += size;
    return mempcpy(start, &frame, sizeof(frame));
}

UCS_INLINE void uct_tcp_queue_refer(uct_tcp_queue_t *queue, const void *buffer, size_t length)
{
    if (length > 0) {
        queue->iov[queue->count++] = (struct iovec){(void *)buffer, length};
    }
}

static void uct_tcp_queue_advance(uct_tcp_queue_t *queue, size_t sent)
{
    for (; queue->first < queue->count; queue->first++) {
        struct iovec *iov = &queue->iov[queue->first];
        if (sent < iov->iov_len) {
            *iov = (struct iovec){(char *)iov->iov_base + sent, iov->iov_len - sent};
            if (queue->first > 0 && queue->comp_count > queue->comps_sent) {
                queue->comps_sent = queue->comp_count - 1;
            }
            return;
        }
        sent -= iov->iov_len;
    }
    queue->comps_sent = queue->comp_count;
    uct_tcp_queue_rewind(queue);
}

static void uct_tcp_queue_release(uct_tcp_iface_t *iface, uct_tcp_queue_t *queue)
{
    if (iface->spare_count < UCT_TCP_SPARE_QUEUES) {
        iface->spares[iface->spare_count++] = queue;
    } else {
        free(queue);
    }
}

UCS_INLINE bool uct_tcp_queue_has_bytes(const uct_tcp_queue_t *queue)
{
    return queue->iov[0].iov_len > 0;
}

/* Gives back a queue that is empty, or sees that progress comes for what it can do. */
static void uct_tcp_ep_settle(uct_tcp_ep_t *ep)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);
    uct_tcp_queue_t *queue = ep->queue;
    bool has_bytes = uct_tcp_queue_has_bytes(queue);

    if (ep->is_due) {
        return;
    }
    if (queue->comps_sent > 0 || (has_bytes && !ep->blocked)) {
        ep->is_due = true;
        ucs_list_add_tail(&iface->due, &ep->due_link);
    } else if (!has_bytes) {
        uct_tcp_queue_release(iface, queue);
        ep->queue = NULL;
    }
}

/*
 * Over loopback the megabytes that the kernel would queue fall out of the cache before they are
 * read. Keeping it short of unsent data makes 16 MiB messages a quarter faster. Smaller ones keep
 * the deep queue, which lets them complete while the receiver is busy.
 */
static void uct_tcp_socket_pace(uct_tcp_socket_t *socket, bool is_paced)
{
    if (ucs_unlikely(socket->is_paced != is_paced)) {
        int limit = is_paced ? UCT_TCP_PACED_UNSENT : 0; /* 0 is the system's default */
        socket->is_paced = is_paced;
        setsockopt(socket->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &limit, sizeof(limit));
    }
}

/* Offers the whole queue to the kernel. Returns whether it took any. */
static bool uct_tcp_ep_write(uct_tcp_ep_t *ep)
{
    uct_tcp_queue_t *queue = ep->queue;
    struct msghdr message = {.msg_iov = &queue->iov[queue->first],
                             .msg_iovlen = queue->count - queue->first};
    const struct iovec *iov = message.msg_iov;

    if (ucs_unlikely(ep->tx->connecting)) {
        ucs_socket_refresh(ep->tx->fd, &ep->peer.any, sizeof(ep->peer));
    }
    uct_tcp_socket_pace(ep->tx, queue->count > 1 && queue->iov[1].iov_len > UCT_TCP_PACED_BODY &&
                                    uct_tcp_ep_iface(ep)->device.address.is_loopback);
    ssize_t sent = message.msg_iovlen == 1
                       ? send(ep->tx->fd, iov->iov_base, iov->iov_len, MSG_NOSIGNAL)
                       : sendmsg(ep->tx->fd, &message, MSG_NOSIGNAL);
    if (ucs_likely(sent > 0)) {
        uct_tcp_queue_advance(queue, sent);
        if (ucs_unlikely(ep->tx->connecting)) {
            uct_tcp_socket_connected(ep->tx);
        }
    } else if (!ucs_socket_must_wait()) {
        /* The reader finds the end, and reports it behind whatever has arrived. */
        ep->error = errno;
        shutdown(ep->tx->fd, SHUT_RDWR);
    }

    if (ucs_unlikely(ep->blocked != uct_tcp_queue_has_bytes(queue))) {
        ep->blocked = !ep->blocked;
        uct_tcp_socket_watch(uct_tcp_ep_iface(ep), ep->tx);
    }
    return sent > 0;
}

/* Tries a blocked endpoint again. */
unsigned uct_tcp_ep_resume(uct_tcp_ep_t *ep)
{
    if (ep->error != 0 || !uct_tcp_ep_write(ep)) {
        return 0;
    }
    uct_tcp_ep_settle(ep);
    return 1;
}

bool uct_tcp_ep_can_send(uct_base_ep_t *base_ep)
{
    uct_tcp_ep_t *ep = (uct_tcp_ep_t *)base_ep;

    return !ep->blocked && (ep->queue == NULL || ep->queue->comp_count < UCT_TCP_BATCH_SENDS);
}

static ucs_status_t uct_tcp_ep_take_queue(uct_tcp_ep_t *ep)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    uct_tcp_queue_t *queue =
        iface->spare_count > 0 ? iface->spares[--iface->spare_count] : malloc(sizeof(*queue));
    if (ucs_unlikely(queue == NULL)) {
        return uct_base_ep_fail(&ep->super, UCS_ERR_NO_MEMORY, "no memory for a tcp send queue");
    }

    ep->queue = queue;
    queue->comp_count = queue->comps_sent = 0;
    uct_tcp_queue_rewind(queue);
    if (ucs_likely(ep->tx != NULL)) {
        return UCS_OK;
    }
    queue->iov[0].iov_len = sizeof(uct_tcp_greeting_t);
    return uct_tcp_ep_dial(ep, (uct_tcp_greeting_t *)queue->bytes);
}

/* How every send starts. After UCS_OK the queue has room for any one of them. */
UCS_INLINE ucs_status_t uct_tcp_ep_reserve(uct_tcp_ep_t *ep, uint8_t id, size_t length)
{
    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_base_ep_refuse("active message id", id, UCT_AM_ID_MAX - 1);
    }
    if (ucs_unlikely(length > UCT_TCP_MAX_MESSAGE)) {
        return uct_base_ep_refuse("active message length", length, UCT_TCP_MAX_MESSAGE);
    }
    if (ucs_unlikely(ep->super.gate != UCS_OK)) {
        return ep->super.gate;
    }
    if (ucs_unlikely(!uct_tcp_ep_can_send(&ep->super))) {
        return uct_base_ep_starve(&ep->super);
    }
    return ep->queue != NULL ? UCS_OK : uct_tcp_ep_take_queue(ep);
}

/* How every send ends. UCS_OK means that the kernel has it, and that no completion is before it. */
static ucs_status_t uct_tcp_ep_submit(uct_tcp_ep_t *ep, uct_completion_t *comp, bool hold)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);
    uct_tcp_queue_t *queue = ep->queue;

    if (comp != NULL) {
        queue->comps[queue->comp_count++] = comp;
    }
    if (!hold || queue->iov[0].iov_len >= UCT_TCP_BATCH_BYTES) {
        uct_tcp_ep_write(ep);
        uct_tcp_socket_touch(iface, ep->blocked ? ep->tx : ep->rx);
    }

    bool is_done = !uct_tcp_queue_has_bytes(queue) && (comp == NULL || queue->comp_count == 1);
    if (is_done && comp != NULL) {
        queue->comp_count = queue->comps_sent = 0;
    }
    uct_tcp_ep_settle(ep);
    return is_done ? UCS_OK : UCS_INPROGRESS;
}

/* For a send that is complete as far as its caller can tell. */
static ucs_status_t uct_tcp_ep_submit_copied(uct_tcp_ep_t *ep)
{
    ep->queue->is_owed = true;
    uct_tcp_ep_submit(ep, NULL, false);
    return UCS_OK;
}

/* The greeting goes by itself. A socket that has taken it is connected. */
ucs_status_t uct_tcp_ep_connect(uct_base_ep_t *base_ep)
{
    uct_tcp_ep_t *ep = (uct_tcp_ep_t *)base_ep;

    if (base_ep->status == UCS_OK && ep->tx == NULL && uct_tcp_ep_take_queue(ep) == UCS_OK) {
        uct_tcp_ep_submit(ep, NULL, false);
    }
    return base_ep->status == UCS_OK && ep->tx->connecting ? uct_base_ep_starve(base_ep)
                                                           : base_ep->status;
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
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    ucs_status_t status = uct_tcp_ep_reserve(ep, id, length);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    uct_tcp_queue_t *queue = ep->queue;
    bool hold = ep->round == iface->round && length <= UCT_TCP_MAX_HELD && comp != NULL &&
                iface->settings.batch && !iface->armed;
    ep->round = iface->round;
    if (hold || length <= UCT_TCP_MAX_COPIED) {
        uct_tcp_queue_copy(queue, id, header, header_length, iov, count, length);
        return uct_tcp_ep_submit(ep, comp, hold);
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

    ucs_status_t status = uct_tcp_ep_reserve(ep, id, length);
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

    ucs_status_t status = uct_tcp_ep_reserve(ep, id, 0);
    if (status != UCS_OK) {
        return status;
    }

    char *start = uct_tcp_queue_end(ep->queue);
    size_t length = pack(start + sizeof(uct_tcp_frame_t), arg);
    if (length > UCT_TCP_MAX_MESSAGE) {
        uct_tcp_ep_settle(ep);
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

    ucs_status_t status = uct_tcp_ep_reserve(ep, id, header_length);
    if (status != UCS_OK) {
        return status;
    }
    ep->round = uct_tcp_ep_iface(ep)->round;
    uct_tcp_queue_copy(ep->queue, id, header, header_length, NULL, 0, header_length);
    uct_tcp_queue_append(ep->queue, uct_tcp_frame(UCT_TCP_FRAME_BODY, body_length), 0);
    uct_tcp_queue_refer(ep->queue, body, body_length);
    return uct_tcp_ep_submit(ep, comp, false);
}

/* Complete when the kernel has everything, and the completions of earlier sends have run. */
ucs_status_t uct_tcp_ep_flush(uct_ep_h tl_ep, unsigned flags, uct_completion_t *comp)
{
    uct_tcp_ep_t *ep = (uct_tcp_ep_t *)tl_ep;
    uct_tcp_queue_t *queue = ep->queue;

    if (queue == NULL) {
        return UCS_OK;
    }
    if (!uct_tcp_ep_can_send(&ep->super)) {
        return uct_base_ep_starve(&ep->super);
    }

    /* The endpoint is due, so the next progress call will see to it. */
    if (comp != NULL) {
        queue->comps[queue->comp_count++] = comp;
        if (!uct_tcp_queue_has_bytes(queue)) {
            queue->comps_sent = queue->comp_count;
        }
    }
    return UCS_INPROGRESS;
}

void uct_tcp_iface_send_held(uct_tcp_iface_t *iface)
{
    uct_tcp_ep_t *ep;

    ucs_list_for_each (ep, &iface->due, due_link) {
        if (uct_tcp_queue_has_bytes(ep->queue) && !ep->blocked && ep->super.status == UCS_OK) {
            uct_tcp_ep_write(ep);
        }
    }
}

/* Runs the completions that are due now. Those that the callbacks cause wait for the next call. */
unsigned uct_tcp_iface_complete(uct_tcp_iface_t *iface)
{
    UCS_LIST_HEAD(due);
    unsigned total = 0;

    ucs_list_splice_tail(&due, &iface->due);
    ucs_list_head_init(&iface->due);
    while (!ucs_list_is_empty(&due)) {
        uct_tcp_ep_t *ep = ucs_list_extract_head(&due, uct_tcp_ep_t, due_link);
        uct_tcp_queue_t *queue = ep->queue;
        unsigned count = queue->comps_sent;

        for (unsigned i = 0; i < count; i++) {
            uct_completion_finish(queue->comps[i], UCS_OK);
        }
        queue->comp_count -= count;
        queue->comps_sent -= count;
        memmove(queue->comps, queue->comps + count, queue->comp_count * sizeof(queue->comps[0]));
        ep->is_due = false;
        uct_tcp_ep_settle(ep);
        total += count;
    }
    return total;
}

void uct_tcp_ep_stop(uct_base_ep_t *base_ep)
{
    uct_tcp_ep_t *ep = (uct_tcp_ep_t *)base_ep;
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);
    uct_tcp_queue_t *queue = ep->queue;
    const ucs_status_t status = base_ep->status;
    struct iovec owed = {0};

    if (queue != NULL && queue->is_owed && queue->first == 0) {
        owed = queue->iov[0];
    }
    if (ep->is_due) {
        ucs_list_del(&ep->due_link);
    }
    uct_tcp_ep_disconnect(ep, owed.iov_base, owed.iov_len);
    uct_tcp_iface_free_closed(iface);

    /* Last, since a callback may destroy the endpoint. */
    if (queue != NULL) {
        ep->queue = NULL;
        for (unsigned i = 0; i < queue->comp_count; i++) {
            uct_completion_finish(queue->comps[i], i < queue->comps_sent ? UCS_OK : status);
        }
        uct_tcp_queue_release(iface, queue);
    }
}

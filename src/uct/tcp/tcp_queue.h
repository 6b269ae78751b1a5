/*
 * An endpoint's send queue: a buffer of copied frames, and perhaps the caller's own buffers for one
 * last send. The worker fills the queue, and either the worker or the async thread writes it to the
 * socket. Both hold the interface's tx_lock meanwhile. Only the worker touches the completions.
 *
 * A position is the number of bytes that an endpoint has sent up to some point of its stream.
 */
#pragma once

#include <uct/tcp/tcp.h>

#include <string.h>

#define UCT_TCP_BATCH_BYTES (56 * 1024UL) /* plus one small frame, this fills a tcp segment */
#define UCT_TCP_FIRST_COMPS 512

/* A completion, which is due once the kernel has taken the stream up to the position `end`. */
typedef struct {
    uct_completion_t *comp;
    uint64_t end;
} uct_tcp_comp_t;

struct uct_tcp_queue {
    /* iov[0] is the copied frames, and the last may be padding. Those before `first` are sent. */
    struct iovec iov[1 + UCT_TCP_MAX_IOV + 1];
    unsigned first;
    unsigned count;
    bool has_completed_sends; /* the copied frames include a send reported as complete */
    bool is_stuck;            /* the kernel has taken only a part of the queue */
    bool worker_has_tried;    /* the worker has tried a write since the last alarm */
    bool has_refused;         /* a send has been refused because the queue is stuck */
    int error;                /* of a write that has failed for good */
    uct_tcp_ep_t *ep;
    ucs_list_link_t link; /* in the interface's queues */

    size_t comp_count;
    size_t comp_capacity;
    uct_tcp_comp_t *comps; /* first_comps, until a longer burst needs more */
    uct_tcp_comp_t first_comps[UCT_TCP_FIRST_COMPS];
    char bytes[UCT_TCP_BATCH_BYTES + UCT_TCP_MAX_MESSAGE + 2 * sizeof(uct_tcp_frame_t)];
};

/* Gives the endpoint an empty queue, or fails it. */
ucs_status_t uct_tcp_queue_take(uct_tcp_ep_t *ep);

/* Takes the queue from its endpoint, and out of the async thread's reach. */
void uct_tcp_queue_detach(uct_tcp_queue_t *queue);
void uct_tcp_queue_release(uct_tcp_iface_t *iface, uct_tcp_queue_t *queue);

/* Makes room for more completions, or fails the endpoint. */
ucs_status_t uct_tcp_queue_grow(uct_tcp_queue_t *queue);

/*
 * Writes as much of the queue as the kernel takes, on either thread. Returns whether it took any.
 */
bool uct_tcp_queue_write(uct_tcp_queue_t *queue);

/* Has the async thread write the queue unless the worker does so first. */
void uct_tcp_queue_set_alarm(uct_tcp_iface_t *iface, bool is_urgent);

UCS_INLINE bool uct_tcp_queue_has_bytes(const uct_tcp_queue_t *queue)
{
    return queue->iov[0].iov_len > 0;
}

/* Whether a send that has not been reported complete is in the queue, or has been refused by it. */
UCS_INLINE bool uct_tcp_queue_has_unfinished_sends(const uct_tcp_queue_t *queue)
{
    return queue->has_refused || (uct_tcp_queue_has_bytes(queue) && !queue->has_completed_sends);
}

/* The position behind the last byte in the queue. */
UCS_INLINE uint64_t uct_tcp_queue_end_position(const uct_tcp_queue_t *queue)
{
    uint64_t end = queue->ep->written;

    for (unsigned i = queue->first; i < queue->count; i++) {
        end += queue->iov[i].iov_len;
    }
    return end;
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

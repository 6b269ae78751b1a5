/* Event queues: pipes from which libibverbs reads completion events and asynchronous events. */
#include "queues.h"

#include <fcntl.h>
#include <stdio.h>

/*
 * Returns the model's end, or -1. It is opened anew, so that it can both add and take back events
 * without ever blocking, whatever mode the client gives its own end.
 */
int model_event_queue_open(int *client_fd)
{
    char path[32];
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) != 0) {
        return -1;
    }

    snprintf(path, sizeof(path), "/proc/self/fd/%d", ends[0]);
    int queue = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
    close(ends[1]);
    if (queue < 0) {
        close(ends[0]);
    }

    *client_fd = ends[0];
    return queue;
}

static bool push(int queue, const void *event, size_t size)
{
    if (write(queue, event, size) != (ssize_t)size) {
        model_log("an event is lost: thousands are waiting to be read");
        return false;
    }
    return true;
}

/* For a port event the object is the context, and its user handle the port number. */
void model_event_raise(struct model_object *object, enum ibv_event_type type)
{
    struct ib_uverbs_async_event_desc event = {.element = object->user_handle, .event_type = type};

    object->async_events += push(object->context->async_queue, &event, sizeof(event));
}

void model_event_raise_completion(struct model_cq *cq)
{
    struct ib_uverbs_comp_event_desc event = {cq->object.user_handle};

    cq->armed = MODEL_DISARMED;
    cq->completion_events += push(cq->channel->queue, &event, sizeof(event));
    model_count(&cq->object, MLX5_MODEL_CQ_EVENT, 1);
}

/* Removes the unread events that begin with this handle, and returns their number. */
static unsigned withdraw(int queue, uint64_t handle, size_t event_size)
{
    static uint8_t events[1 << 20]; /* a pipe of 16 pages of any size */
    ssize_t size = read(queue, events, sizeof(events));
    unsigned count = 0;

    for (uint8_t *event = events; event - events < size; event += event_size) {
        if (memcmp(event, &handle, sizeof(handle)) == 0) {
            count++;
        } else {
            push(queue, event, event_size);
        }
    }
    return count;
}

/*
 * For an object about to be freed, to which its unread events would point. Both return how many
 * events the client did read, since libibverbs waits for them to be acknowledged.
 */
unsigned model_events_withdraw(struct model_object *object)
{
    if (object->async_events == 0) {
        return 0;
    }
    return object->async_events - withdraw(object->context->async_queue, object->user_handle,
                                           sizeof(struct ib_uverbs_async_event_desc));
}

unsigned model_events_withdraw_completions(struct model_cq *cq)
{
    if (cq->completion_events == 0) {
        return 0;
    }
    return cq->completion_events - withdraw(cq->channel->queue, cq->object.user_handle,
                                            sizeof(struct ib_uverbs_comp_event_desc));
}

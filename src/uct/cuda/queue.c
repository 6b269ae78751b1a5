/*
 * A queue is a stream, and its marks are events. The stream is non-blocking, so that its copies do
 * not wait behind the program's default stream.
 */
#include <uct/cuda/cuda.h>

#include <ucs/debug/log.h>

#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>

static pthread_mutex_t uct_cuda_queues_lock = PTHREAD_MUTEX_INITIALIZER;
static UCS_LIST_HEAD(uct_cuda_queues);

ucs_status_t uct_cuda_queue_id(const void *buffer, uint64_t *id_p)
{
    uct_cuda_context_t context;
    uct_cuda_fault_t fault;

    if (!uct_cuda_context_of(buffer, &context, &fault)) {
        return uct_cuda_report(&fault, "find the context of a GPU buffer");
    }
    *id_p = context.id;
    return UCS_OK;
}

/* The memory is the caller's and not the driver's, so it stays mapped if the context is reset. */
static void uct_cuda_queue_pin(uct_accel_queue_h queue, void *staging, size_t length)
{
    static bool has_warned;

    uct_cuda_result_t result =
        uct_cuda.cuMemHostRegister(staging, length, UCT_CU_MEMHOSTREGISTER_PORTABLE);
    if (result == UCT_CUDA_SUCCESS) {
        queue->pinned = staging;
    } else if (!__atomic_exchange_n(&has_warned, true, __ATOMIC_RELAXED)) {
        ucs_warn("cannot pin %zu bytes for copies to and from the GPU, which will be slow: %s; "
                 "free some host memory",
                 length, uct_cuda_result_text(result));
    }
}

ucs_status_t uct_cuda_queue_open(const void *buffer, void *staging, size_t length,
                                 uct_accel_queue_h *queue_p)
{
    uct_cuda_fault_t fault = {0};

    uct_accel_queue_h queue = calloc(1, sizeof(*queue));
    if (queue == NULL) {
        return ucs_no_memory("a CUDA stream");
    }
    if (uct_cuda_context_of(buffer, &queue->context, &fault) &&
        uct_cuda_enter(&queue->context, &fault)) {
        if (UCT_CUDA_TRY(&fault, cuStreamCreate, &queue->stream, UCT_CU_STREAM_NON_BLOCKING)) {
            uct_cuda_queue_pin(queue, staging, length);
        }
        uct_cuda_leave();
    }
    if (fault.result != UCT_CUDA_SUCCESS) {
        free(queue);
        return uct_cuda_report(&fault, "create a CUDA stream");
    }

    pthread_mutex_lock(&uct_cuda_queues_lock);
    ucs_list_add_tail(&uct_cuda_queues, &queue->link);
    pthread_mutex_unlock(&uct_cuda_queues_lock);
    *queue_p = queue;
    return UCS_OK;
}

/*
 * Giving up on a queue that still runs would leave the GPU with buffers that we then free, so this
 * tries twice. A fault of the GPU's is reported again at each call.
 */
static bool uct_cuda_queue_wait(uct_accel_queue_h queue, uct_cuda_fault_t *fault)
{
    return uct_cuda.cuStreamSynchronize(queue->stream) == UCT_CUDA_SUCCESS ||
           UCT_CUDA_TRY(fault, cuStreamSynchronize, queue->stream);
}

/* A lost context has taken its streams, events and registrations with it. */
void uct_cuda_queue_close(uct_accel_queue_h queue)
{
    uct_cuda_fault_t fault;

    pthread_mutex_lock(&uct_cuda_queues_lock);
    ucs_list_del(&queue->link);
    pthread_mutex_unlock(&uct_cuda_queues_lock);

    if (uct_cuda_enter(&queue->context, &fault)) {
        uct_cuda_queue_wait(queue, &fault); /* a wake-up may not have been written yet */
        for (unsigned i = 0; i < UCT_CUDA_MAX_MARKS; i++) {
            if (queue->marks[i].event != NULL) {
                uct_cuda.cuEventDestroy(queue->marks[i].event);
            }
        }
        uct_cuda.cuStreamDestroy(queue->stream);
        if (queue->pinned != NULL) {
            uct_cuda.cuMemHostUnregister(queue->pinned);
        }
        uct_cuda_leave();
    }
    free(queue);
}

bool uct_cuda_queue_is_lost(uct_accel_queue_h queue)
{
    return uct_cuda_context_is_lost(&queue->context);
}

/* One fault fails all the copies that are in the queue, and gets one line. */
static ucs_status_t uct_cuda_queue_status(uct_accel_queue_h queue, const uct_cuda_fault_t *fault,
                                          const char *what)
{
    if (fault->result == UCT_CUDA_SUCCESS) {
        return UCS_OK;
    }
    if (queue->has_reported) {
        return uct_cuda_fault_status(fault);
    }
    queue->has_reported = true;
    return uct_cuda_report(fault, what);
}

ucs_status_t uct_cuda_post_copy(uct_accel_queue_h queue, void *dest, const void *source,
                                size_t length)
{
    uct_cuda_fault_t fault = {0};

    if (uct_cuda_enter(&queue->context, &fault)) {
        UCT_CUDA_TRY(&fault, cuMemcpyAsync, dest, source, length, queue->stream);
        uct_cuda_leave();
    }
    return uct_cuda_queue_status(queue, &fault, "copy GPU memory");
}

/* If no event can be recorded, taking the mark waits for the whole stream instead. */
bool uct_cuda_post_mark(uct_accel_queue_h queue)
{
    uct_cuda_fault_t fault;

    if (queue->marks_posted - queue->marks_taken == UCT_CUDA_MAX_MARKS) {
        return false;
    }

    unsigned index = queue->marks_posted++ % UCT_CUDA_MAX_MARKS;
    uct_cuda_event_h *event_p = &queue->marks[index].event;
    queue->marks[index].is_recorded = false;
    if (uct_cuda_enter(&queue->context, &fault)) {
        queue->marks[index].is_recorded =
            (*event_p != NULL ||
             UCT_CUDA_TRY(&fault, cuEventCreate, event_p, UCT_CU_EVENT_DISABLE_TIMING)) &&
            UCT_CUDA_TRY(&fault, cuEventRecord, *event_p, queue->stream);
        uct_cuda_leave();
    }
    return true;
}

ucs_status_t uct_cuda_take_mark(uct_accel_queue_h queue, bool must_wait)
{
    unsigned index = queue->marks_taken % UCT_CUDA_MAX_MARKS;
    uct_cuda_fault_t fault = {0};

    if (uct_cuda_enter(&queue->context, &fault)) {
        uct_cuda_result_t result = queue->marks[index].is_recorded
                                       ? uct_cuda.cuEventQuery(queue->marks[index].event)
                                       : UCT_CUDA_ERROR_NOT_SUPPORTED;
        bool is_running = result == UCT_CUDA_ERROR_NOT_READY && !must_wait;
        if (result != UCT_CUDA_SUCCESS && !is_running) {
            uct_cuda_queue_wait(queue, &fault);
        }
        uct_cuda_leave();
        if (is_running) {
            return UCS_INPROGRESS;
        }
    }

    ucs_status_t status = uct_cuda_queue_status(queue, &fault, "finish a copy of GPU memory");

    /* An empty queue starts anew, so that one which never has many marks makes few events. */
    if (++queue->marks_taken == queue->marks_posted) {
        queue->marks_taken = queue->marks_posted = 0;
        queue->has_reported = false;
    }
    return status;
}

static void uct_cuda_wake(uct_cuda_stream_h stream, uct_cuda_result_t result, void *fd)
{
    eventfd_write((intptr_t)fd, 1);
}

/* Unlike cuLaunchHostFunc(), this calls back even after a fault of the GPU's. */
bool uct_cuda_post_wakeup(uct_accel_queue_h queue, int fd)
{
    uct_cuda_fault_t fault = {0};

    if (uct_cuda_enter(&queue->context, &fault)) {
        UCT_CUDA_TRY(&fault, cuStreamAddCallback, queue->stream, uct_cuda_wake,
                     (void *)(intptr_t)fd, 0);
        uct_cuda_leave();
    }
    return fault.result == UCT_CUDA_SUCCESS;
}

/* This is rare, so it has a stream only while it runs. */
ucs_status_t uct_cuda_copy_now(void *buffer, void *host, size_t length, bool is_to_host)
{
    struct uct_accel_queue queue;
    uct_cuda_fault_t fault = {0};

    if (uct_cuda_context_of(buffer, &queue.context, &fault) &&
        uct_cuda_enter(&queue.context, &fault)) {
        if (UCT_CUDA_TRY(&fault, cuStreamCreate, &queue.stream, UCT_CU_STREAM_NON_BLOCKING)) {
            if (UCT_CUDA_TRY(&fault, cuMemcpyAsync, is_to_host ? host : buffer,
                             is_to_host ? buffer : host, length, queue.stream)) {
                uct_cuda_queue_wait(&queue, &fault);
            }
            uct_cuda.cuStreamDestroy(queue.stream);
        }
        uct_cuda_leave();
    }
    return fault.result == UCT_CUDA_SUCCESS ? UCS_OK : uct_cuda_report(&fault, "copy GPU memory");
}

void uct_cuda_wait_for_all(void)
{
    uct_accel_queue_h queue;
    uct_cuda_fault_t fault;

    pthread_mutex_lock(&uct_cuda_queues_lock);
    ucs_list_for_each (queue, &uct_cuda_queues, link) {
        if (uct_cuda_enter(&queue->context, &fault)) {
            uct_cuda_queue_wait(queue, &fault);
            uct_cuda_leave();
        }
    }
    pthread_mutex_unlock(&uct_cuda_queues_lock);
}

/* For a forked child, in which the driver refuses every call on the parent's queues. */
void uct_cuda_queues_forget(void)
{
    uct_cuda_queues_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

/* What the files of the CUDA module share. uct/accel.h describes the calls that ucp makes. */
#pragma once

#include <uct/accel.h>
#include <uct/cuda/driver.h>

#include <ucs/datastruct/list.h>

/* context.c */

/* A context, and its id. After a reset the same handle has another id. */
typedef struct {
    uct_cuda_context_h handle;
    uct_cuda_word_t id;
    int device; /* the ordinal */
} uct_cuda_context_t;

/* The context in which to use a device buffer: its own, or else one on its GPU. */
bool uct_cuda_context_of(const void *buffer, uct_cuda_context_t *context, uct_cuda_fault_t *fault);

/* The context in which to allocate: the thread's, or else an active primary one, or else GPU 0's.
 */
bool uct_cuda_context_choose(uct_cuda_context_t *context, uct_cuda_fault_t *fault);

/* Returns false if the thread has no context. The id is not set. */
bool uct_cuda_context_current(uct_cuda_context_t *context);

bool uct_cuda_context_is_lost(const uct_cuda_context_t *context);

/* Makes the context current, unless it is lost. After true, uct_cuda_leave() must follow. */
bool uct_cuda_enter(const uct_cuda_context_t *context, uct_cuda_fault_t *fault);
void uct_cuda_leave(void);

/* Releases the primary contexts that only we had needed. */
void uct_cuda_contexts_release(void);

/* memory.c */

/* Whole allocations that lie side by side: one of cuMemAlloc(), or any number of VMM mappings. */
typedef struct {
    char *start;
    size_t length;
    uint64_t id; /* a hash of their buffer ids, which the driver never uses again */
    enum {
        UCT_CUDA_PRIVATE, /* no other process can map them */
        UCT_CUDA_BY_HANDLE,
        UCT_CUDA_BY_DESCRIPTOR
    } sharing;
    bool is_managed;
} uct_cuda_span_t;

/* The span that covers a device buffer. Its context must be current. */
bool uct_cuda_span_of(const void *buffer, size_t length, uct_cuda_span_t *span,
                      uct_cuda_fault_t *fault);

ucs_memory_type_t uct_cuda_detect(const void *buffer, ucs_sys_device_t *device_p);
ucs_status_t uct_cuda_allocate(ucs_memory_type_t type, size_t length, void **buffer_p);
void uct_cuda_free(void *buffer);
ucs_sys_device_t uct_cuda_current_device(void);
bool uct_cuda_find_extent(const void *buffer, size_t length, uct_accel_extent_t *extent);
uint64_t uct_cuda_allocation_id(const void *address);
int uct_cuda_open_dmabuf(void *start, size_t length, size_t *offset_p);

/* queue.c */

#define UCT_CUDA_MAX_MARKS 32

struct uct_accel_queue {
    ucs_list_link_t link; /* among the queues of the process */
    uct_cuda_context_t context;
    uct_cuda_stream_h stream;
    void *pinned; /* or NULL */
    unsigned marks_posted, marks_taken;
    bool has_reported; /* a failure, since the queue was last empty */
    struct {
        uct_cuda_event_h event; /* made at its first use */
        bool is_recorded;
    } marks[UCT_CUDA_MAX_MARKS];
};

ucs_status_t uct_cuda_queue_id(const void *buffer, uint64_t *id_p);
ucs_status_t uct_cuda_queue_open(const void *buffer, void *staging, size_t length,
                                 uct_accel_queue_h *queue_p);
void uct_cuda_queue_close(uct_accel_queue_h queue);
bool uct_cuda_queue_is_lost(uct_accel_queue_h queue);
ucs_status_t uct_cuda_post_copy(uct_accel_queue_h queue, void *dest, const void *source,
                                size_t length);
bool uct_cuda_post_mark(uct_accel_queue_h queue);
ucs_status_t uct_cuda_take_mark(uct_accel_queue_h queue, bool must_wait);
bool uct_cuda_post_wakeup(uct_accel_queue_h queue, int fd);
ucs_status_t uct_cuda_copy_now(void *buffer, void *host, size_t length, bool is_to_host);
void uct_cuda_wait_for_all(void);
void uct_cuda_queues_forget(void);

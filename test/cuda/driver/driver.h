/*
 * What the files of the software CUDA driver share. One lock guards all of it: ENTER() takes it for
 * the length of a driver call, and only a wait for queued work drops it in between.
 */
#pragma once

#include "../api.h"
#include "../cuda_model.h"

#include <pthread.h>

#define MAX_GPUS    8
#define GRANULARITY ((size_t)2 << 20) /* a GPU page */

static inline size_t round_up(size_t value, size_t unit)
{
    return (value + unit - 1) / unit * unit;
}

/* Returns from the calling function if the expression gives an error. */
#define TRY(expression)                                                                            \
    do {                                                                                           \
        CUresult tried = (expression);                                                             \
        if (tried != CUDA_SUCCESS) {                                                               \
            return tried;                                                                          \
        }                                                                                          \
    } while (0)

/* Returns the error from the calling function unless the condition holds. */
#define REQUIRE(condition, error) TRY((condition) ? CUDA_SUCCESS : (error))

/* call.c: what every driver call does first */

enum needs {
    NEEDS_NOTHING,
    NEEDS_INIT,
    NEEDS_CONTEXT /* a usable one, current to the calling thread */
};

enum driver_state {
    DRIVER_LOADED,
    DRIVER_READY,    /* after cuInit() */
    DRIVER_FORKED,   /* in the child of a process that was ready */
    DRIVER_SHUT_DOWN /* by an exit handler */
};

struct function {
    const char *symbol;
    uint64_t calls;
    struct function *next;
};

extern pthread_mutex_t driver_lock;
extern enum driver_state driver_state;

CUresult call_begin(struct function *function, enum needs needs);
void call_end(struct function **function);
CUresult misuse(CUresult error, const char *what);

/* Opens a driver function: counts the call, and holds the lock until the function returns. */
#define ENTER(needs)                                                                               \
    static struct function this_function = {.symbol = __func__};                                   \
    struct function *entered __attribute__((cleanup(call_end), unused)) = &this_function;          \
    TRY(call_begin(&this_function, needs))

/* control.c: counts and injected failures */

extern uint64_t counts[CUDA_MODEL_NUM_COUNTS];
#define COUNT(name) counts[CUDA_MODEL_##name]

CUresult control_note_call(struct function *function);
bool control_copy_faults(void);

/* device.c: a device is this process's ordinal; a GPU is the number that all processes agree on */

extern struct settings {
    const char *folder;
    size_t gpu_bytes;
    bool peer_access;
    bool dmabuf;
    unsigned unready_queries;
    uint64_t late_ns;
} settings;

extern uint64_t process_id; /* random, so that it is unique across PID namespaces */

bool device_exists(CUdevice device);
int device_gpu(CUdevice device);
CUdevice gpu_device(int gpu); /* -1 if this process cannot see the GPU */

/* context.c */

struct context {
    unsigned long long id; /* 0 while inactive; a primary context gets a new one each time */
    CUdevice device;
    unsigned flags;
    unsigned retains;
    CUresult fault; /* of a copy; it stays until the context ends */
    struct stream *default_stream;
    unsigned num_streams, num_events;
    struct context *next;
};

struct context *context_current(void);
CUresult context_status(const struct context *context);

/* block.c: GPU memory, which may be shared among processes */

#define BLOCK_NAME_BYTES 48

struct block_header {
    char name[BLOCK_NAME_BYTES];
    int gpu;
    size_t size;
    bool freed;                     /* by cuMemFree() in the exporter */
    CUmemAllocationProp properties; /* of VMM memory */
};

struct block {
    struct block_header *header;
    char *bytes;
    unsigned references;
    unsigned handles; /* how many of the references are VMM handles */
    bool imported;
    struct block *next;
};

struct block *block_create(int gpu, size_t size); /* NULL if the GPU is full */
int block_open(const char *name);
struct block *block_import(int fd);
struct block *block_of_handle(CUmemGenericAllocationHandle handle);
void block_put(struct block *block);
size_t gpu_used_bytes(int gpu);

/* address.c: ranges of virtual addresses that the CPU cannot access */

struct range {
    CUdeviceptr base;
    size_t size;
    bool is_slab; /* shared by small allocations; otherwise a VMM reservation */
    struct range *next;
};

CUdeviceptr address_map(size_t size, size_t alignment);
void address_unmap(CUdeviceptr base, size_t size);
struct range *range_create(size_t size, size_t alignment, bool is_slab);
struct range *range_find(CUdeviceptr address);
void range_destroy(struct range *range);
CUdeviceptr address_allocate(size_t size);
void address_free(CUdeviceptr base, size_t size);

/* region.c: the allocations, registrations and mappings of this process */

enum region_kind {
    REGION_DEVICE,
    REGION_POOL,
    REGION_VMM,
    REGION_IPC,
    REGION_MANAGED,
    REGION_PINNED,
    REGION_REGISTERED
};

struct region {
    enum region_kind kind;
    CUdeviceptr base;
    size_t size;
    unsigned long long buffer_id;
    struct context *context; /* NULL for pool and VMM memory */
    CUdevice device;
    struct block *block; /* NULL if the CPU can access the region */
    bool sync_memops;
    unsigned char access[MAX_GPUS]; /* VMM: the rights of each device */
    struct {
        uint64_t exporter;
        CUdeviceptr base; /* in the exporter */
        unsigned opens;
    } ipc;
};

static inline bool region_is_host(const struct region *region)
{
    return region->kind == REGION_PINNED || region->kind == REGION_REGISTERED;
}

static inline CUdeviceptr region_end(const struct region *region)
{
    return region->base + region->size;
}

CUresult region_add(struct region region);
void region_destroy(struct region *region);
struct region *region_from(CUdeviceptr address); /* the first one that ends after the address */
struct region *region_find(CUdeviceptr address);
struct region *region_at(CUdeviceptr base, enum region_kind kind);
bool region_overlaps(CUdeviceptr base, size_t size);
bool region_covers(CUdeviceptr address, size_t size);

/* queue.c: the work in streams, and when it is carried out */

struct copy {
    CUdeviceptr to, from;              /* `from` is 0 for a memset */
    unsigned long long to_id, from_id; /* buffer ids at submission; 0 for pageable memory */
    size_t size;
    uint32_t pattern;
    void *snapshot; /* of a source that had to be read at once; freed with the operation */
};

/* A place in a stream, which is reached when that many of its operations are complete. */
struct position {
    struct stream *stream;
    uint64_t count;
};

struct operation {
    enum {
        OPERATION_MARK,
        OPERATION_WAIT,
        OPERATION_COPY,
        OPERATION_FREE,
        OPERATION_CALLBACK
    } kind;
    union {
        struct position wait;
        struct copy copy;
        CUdeviceptr free;
        struct {
            CUhostFn host_function; /* or NULL, with a stream callback */
            CUstreamCallback stream_callback;
            CUstream handle;
            void *argument;
        } callback;
    };
    struct operation *next;
};

/* What streams and events have in common. They are never freed, so a stale handle is recognised. */
struct resource {
    struct context *context;
    unsigned long long context_id;
    bool destroyed;
    unsigned unready_answers;
    struct resource *next;
};

struct stream {
    struct resource resource;
    bool blocking; /* ordered with the default stream */
    struct operation *first, *last;
    uint64_t submitted, completed;
    uint64_t last_callback; /* the value of `submitted` after it */
    uint64_t due_ns;        /* when the driver's thread takes the work up */
    struct stream *next_busy;
};

static inline struct position stream_end(struct stream *stream)
{
    return (struct position){stream, stream->submitted};
}

extern __thread bool on_driver_thread;

CUresult queue_start(void);
CUresult queue_submit(struct stream *stream, struct operation operation);
bool queue_advance(struct position position);
void queue_wait(struct position position);
void queue_wait_all(const struct context *context); /* NULL stands for every context */
void queue_wait_implicitly(void);
void queue_hold(bool hold);

/* stream.c */

struct stream *stream_create(struct context *context, bool blocking);
CUresult stream_resolve(CUstream *stream);
CUresult resource_status(const struct resource *resource);

/* rdma.c */

void *rdma_pin(unsigned long long address, size_t size, int *gpu); /* takes the lock */

/* copy.c */

CUresult copy_carry_out(const struct copy *copy);

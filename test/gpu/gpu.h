/*
 * Tests of GPU memory between two processes. Both run a case's function, and `me` tells them apart.
 * Data goes from SOURCE to SINK. The driver is whichever libcuda.so.1 is found: on a real one the
 * checks of the model's counts are left out. A failed check ends both processes.
 */
#pragma once

#include "../cuda/api.h"
#include "../cuda/cuda_model.h"

#include <ucp/api/ucp.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#define KIB         ((size_t)1 << 10)
#define MIB         ((size_t)1 << 20)
#define LARGE       (2 * MIB) /* a rendezvous, and several chunks if it is staged */
#define SKIP_STATUS 77
#define COUNT_OF(x) (sizeof(x) / sizeof((x)[0]))

/* ---- pair.c: the two processes ---- */

enum {
    SOURCE,
    SINK
};
extern int me;

/* Runs the function in two new processes. Returns 0, SKIP_STATUS, or 1 for a failure. */
int run_pair(void (*function)(void));

__attribute__((noreturn, format(printf, 1, 2))) void fail(const char *format, ...);
__attribute__((noreturn)) void skip(const char *why);

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0 : fail("%s:%d: not so: %s", __FILE__, __LINE__, #condition))
#define EXPECT_THAT(left, relation, right)                                                         \
    do {                                                                                           \
        const long long left_ = (left), right_ = (right);                                          \
        if (!(left_ relation right_)) {                                                            \
            fail("%s:%d: %s is %lld, not " #relation " %lld", __FILE__, __LINE__, #left, left_,    \
                 right_);                                                                          \
        }                                                                                          \
    } while (0)

/* For a ucs_status_t or a CUresult. */
#define OK(call) EXPECT_THAT(call, ==, 0)

/* Each waits for the peer's call of either. The first makes progress meanwhile. */
void barrier(void);
void idle_barrier(void);

/* Has the peer reached the barrier that this process comes to next? */
bool peer_is_waiting(void);

/* Returns the bytes that the peer has given, which last until the next call. */
const void *trade(const void *bytes, size_t length);
uint64_t trade_number(uint64_t number);

/* Returns once the peer has died of SIGKILL. After that, barriers do not wait. */
void kill_peer(void);

double now_s(void);

/* ---- device.c: the driver ---- */

#define GPU_POINTER(name, suffix, version, ...) CUresult (*name##suffix)(__VA_ARGS__);
extern struct driver {
    CUDA_FUNCTIONS(GPU_POINTER)
} cu;

extern const struct cuda_model *model; /* NULL on a real driver */

typedef enum {
    DEVICE,
    MANAGED,
    POOL,
    VMM, /* a mapping for each 2 MiB */
    HOST /* from mmap(), so that the library cannot tell by the address */
} kind_t;

/* Loads the driver without starting it. Returns false if there is none. */
bool load_driver(void);

/* Makes the GPU's primary context current, and allocates there from now on. Skips without it. */
void use_gpu(int ordinal);

/* Resets that context, which frees all buffers but those of VMM and pools, and starts it again. */
void reset_gpu(void);

/* Frees all buffers and contexts. */
void release_gpus(void);

char *allocate(kind_t kind, size_t length);
void release(char *buffer);
size_t free_gpu_bytes(void);

/* Each seed gives other bytes. On the model, holds() does not make queued copies happen. */
void fill(char *buffer, size_t length, unsigned seed);
bool holds(const char *buffer, size_t length, unsigned seed);

/* How much a count of the model has grown between the two calls. */
void start_counting(void);
void stop_counting(void);
uint64_t counted(enum cuda_model_count which);

#define EXPECT_COUNT(count, relation, value)                                                       \
    do {                                                                                           \
        if (model != NULL) {                                                                       \
            EXPECT_THAT(count, relation, value);                                                   \
        }                                                                                          \
    } while (0)
#define MINE(name) counted(CUDA_MODEL_##name)
#define BOTH(name) (MINE(name) + trade_number(MINE(name))) /* both processes must ask */
#define NOW(name)  model->count(CUDA_MODEL_##name)

/* Holds the model's copies back, and lets a thread release them after a while. */
void hold_copies_for(unsigned ms);

/* After release_gpus() and close_ucp(), the driver must have nothing left. */
void expect_no_leak(void);

/* ---- link.c: ucp ---- */

extern ucp_context_h context;
extern ucp_worker_h worker;
extern ucp_ep_h ep;
extern ucs_status_t ep_status; /* what the error handler was told */

typedef enum {
    TAG,
    AM,
    PUT,
    GET,
    OP_COUNT
} op_t;

/* A buffer that one process has mapped, and that the other has a key for. */
typedef struct {
    ucp_mem_h memh;
    ucp_rkey_h rkey;
    uint64_t address;
} window_t;

extern const ucp_request_param_t plain;

void open_ucp(bool handles_errors);
ucp_worker_h new_worker(void);

/* Trades addresses: connects `worker` to the worker that the peer names. */
ucp_ep_h connect_to_peer(ucp_worker_h mine);
ucs_status_ptr_t force_close(void);
void close_ucp(void);

void progress(void);
void progress_for(unsigned ms);
bool is_pending(ucs_status_ptr_t request);

/* Waits for what a call has returned, frees it, and returns its status. */
ucs_status_t finish(ucs_status_ptr_t request);

/* SOURCE sends and SINK receives. The message has the tag of the last new_tag(). */
ucs_status_ptr_t post_tag(char *buffer, size_t length, const ucp_request_param_t *param);
unsigned new_tag(void);

/* Both call these. The owner's failure to map the buffer is returned in both processes. */
ucs_status_t open_window(window_t *window, int owner, ucp_ep_h to_owner, char *buffer,
                         size_t length);
void close_window(window_t *window);

/* Has ucp_mem_map() allocate device memory. */
ucs_status_t map_new_gpu_memory(ucp_mem_h *memh_p);

/* A put with its flush, or a get. */
ucs_status_t access_window(op_t op, const window_t *window, size_t offset, char *buffer,
                           size_t length);

/* Moves new bytes from SOURCE's buffer to SINK's, checks them, and counts the driver's work. */
void transfer(op_t op, char *buffer, size_t length);
void transfer_by_each_op(char *buffer, size_t length);

/* The number of warnings and errors since the last call. Each must have the text, unless NULL. */
unsigned take_lines(const char *text);

/* ---- main.c: the cases ---- */

enum {
    /* The case runs once with each of these. */
    IPC = 1 << 0, /* UCX_TLS=sm,cuda */
    SHM = 1 << 1, /* sm,cuda_copy */
    TCP = 1 << 2, /* tcp,cuda_copy */

    NEEDS_MODEL = 1 << 3,
    HANDLES_ERRORS = 1 << 4, /* UCP_ERR_HANDLING_MODE_PEER */
    BARE = 1 << 5,           /* it starts CUDA and ucp itself; others begin connected, on GPU 0 */
    ALONE = 1 << 6           /* it has one process, and calls run_pair() itself */
};

extern unsigned transport; /* IPC, SHM or TCP */

void add_case(const char *name, void (*function)(void), unsigned flags);

#define CASE(name, flags)                                                                          \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void)                                      \
    {                                                                                              \
        add_case(#name, name, flags);                                                              \
    }                                                                                              \
    static void name(void)

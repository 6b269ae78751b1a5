/*
 * What a test may ask of the software CUDA driver in its own process (docs/cuda-model.md).
 * cuda_model_find() gives NULL on a real driver, so that one test can run on both.
 * Any thread may call any of it, also before cuInit().
 */
#pragma once

#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The counts, each with its name in the counts file. A copy is counted when it is submitted. */
#define CUDA_MODEL_COUNT_LIST(X)                                                                   \
    X(CALLS, calls)                     /* all but cuGetErrorName() and cuGetErrorString() */      \
    X(COPIES, copies)                   /* each copy of a batch counts; a memset does not */       \
    X(BYTES, bytes)                     /* of those copies */                                      \
    X(PAGEABLE_COPIES, pageable_copies) /* a real driver may block in these, even if Async */      \
    X(IPC_COPIES, ipc_copies)           /* to or from imported memory, legacy IPC or VMM */        \
    X(SYNCS, syncs)                     /* Synchronize calls, and copies that block the caller */  \
    X(IMPLICIT_SYNCS, implicit_syncs)   /* waits for all work, in calls that free memory */        \
    X(IPC_OPENS, ipc_opens)             /* new legacy IPC mappings, and VMM imports */             \
    X(CONTEXTS, contexts)               /* created, or primary ones activated */                   \
    X(INJECTED, injected)               /* failures that fail() and fail_copy() have caused */     \
    X(MISUSES, misuses)                 /* undefined behaviour, each case also logged */           \
    X(PENDING, pending)                 /* operations that are queued now */                       \
    X(LIVE_ALLOCATIONS, live_allocations) /* also registrations and mappings of own VMM memory */  \
    X(LIVE_MAPPINGS, live_mappings)       /* of imported memory */                                 \
    X(LIVE_HANDLES, live_handles) /* references to VMM handles, and address reservations */        \
    X(LIVE_CONTEXTS, live_contexts)                                                                \
    X(LIVE_STREAMS, live_streams)                                                                  \
    X(LIVE_EVENTS, live_events)

#define CUDA_MODEL_COUNT_ENUMERATOR(upper, lower) CUDA_MODEL_##upper,
enum cuda_model_count {
    CUDA_MODEL_COUNT_LIST(CUDA_MODEL_COUNT_ENUMERATOR) CUDA_MODEL_NUM_COUNTS
};

#define CUDA_MODEL_FOREVER UINT64_MAX

/* A function is named without its suffix: "cuMemAlloc" stands for cuMemAlloc_v2. */
struct cuda_model {
    uint64_t (*count)(enum cuda_model_count which);

    /* How often the function has been called, with or without success. */
    uint64_t (*calls)(const char *function);

    /*
     * From its nth next call on (1 is the next), the function does nothing and returns the CUresult
     * `error`, `times` times. NULL stands for any function. Up to 8 such rules apply at once.
     */
    void (*fail)(const char *function, uint64_t nth, uint64_t times, int error);

    /*
     * The nth next copy or memset to be carried out faults. Its context then answers
     * CUDA_ERROR_ILLEGAL_ADDRESS, and calls no host function, until it is reset or destroyed.
     */
    void (*fail_copy)(uint64_t nth);

    /* Forgets all that fail() and fail_copy() have asked for. */
    void (*stop_failing)(void);

    /* While copies and memsets are held, none is carried out, and a call that waits for one blocks.
     */
    void (*hold)(bool held);

    /* Reads memory as it is now, past all queues. False if the driver does not know the range. */
    bool (*peek)(void *buffer, unsigned long long address, size_t size);

    /*
     * For a model of a NIC: maps a range of this process's GPU memory for the CPU, or gives NULL.
     * The memory stays in use, even if it is freed, until the caller unmaps those pages.
     */
    void *(*pin)(unsigned long long address, size_t size, int *gpu);
};

/* What can be read from a dma-buf descriptor of this driver. */
struct cuda_model_dmabuf {
    unsigned long long address, size;
};

/* Gives NULL unless libcuda.so.1 is loaded, and is the software driver. */
static inline const struct cuda_model *cuda_model_find(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    const void *model;

    if (driver == NULL) {
        return NULL;
    }
    model = dlsym(driver, "cuda_model");
    dlclose(driver);
    return (const struct cuda_model *)model;
}

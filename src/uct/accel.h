/*
 * An accelerator: one vendor's GPUs, whose memory the CPU must not load from or store to. This is
 * all that a vendor's module provides; ucp builds its protocols from it. It is a part of uct/ext.h.
 *
 * Any thread may make these calls, but only one at a time may use a given queue. A call that
 * returns an error has logged one line, though copies that are in a queue together may share one.
 * Only the calls that say so wait for the GPU.
 */
#pragma once

#include <ucs/memory/memory_type.h>
#include <ucs/sys/topo/base/topo.h>
#include <ucs/type/status.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Copies that the GPU makes in the background, in the order of their posting. */
typedef struct uct_accel_queue *uct_accel_queue_h;

/* A reference to a peer's memory that is mapped in this process. */
typedef struct uct_accel_mapping *uct_accel_mapping_h;

/* Lets other threads or processes of this host copy to and from a buffer. All zeros is no key. */
typedef struct {
    uint64_t process;
    uint64_t grant;
    uint64_t allocation; /* 0 if only the owner's own process can use the key */
} uct_accel_key_t;

/* Times are in seconds, and bandwidths in bytes a second. */
typedef struct {
    double overhead;         /* the CPU's time to post a copy */
    double latency;          /* from then until a short copy is seen to have ended */
    double host_bandwidth;   /* between host and device memory */
    double device_bandwidth; /* between device buffers, perhaps of two GPUs */
} uct_accel_costs_t;

/* What a NIC needs to register a buffer. */
typedef struct {
    uint64_t id; /* of the allocations under the buffer; never used for other memory */
    void *start; /* their bounds */
    size_t length;
    ucs_sys_device_t device;
} uct_accel_extent_t;

typedef struct {
    const char *name;      /* of its device, and in UCX_TLS of both transports together */
    const char *copy_name; /* of the transport that copies within a process */
    const char *ipc_name;  /* of the one that maps other processes' memory */
    uint64_t memory_types; /* a bit for each */
    uint64_t ipc_types;    /* those of them that other processes may be able to map */
    uct_accel_costs_t costs;

    /* These count the users. The last close gives back all that the module holds. */
    void (*open)(void);
    void (*close)(void);

    /* Starts the driver, which is slow, but creates no context. Logs nothing. */
    unsigned (*count_devices)(void);

    /* Optional. Whether UCX's CPUs would copy small buffers on this host, and so send them eagerly.
     */
    bool (*is_eager_on_ucx)(void);

    /* Asks the driver once. Sets *device_p unless the result is UCS_MEMORY_TYPE_HOST. */
    ucs_memory_type_t (*detect)(const void *buffer, ucs_sys_device_t *device_p);

    /* These may wait for the GPU. */
    ucs_status_t (*allocate)(ucs_memory_type_t type, size_t length, void **buffer_p);
    void (*free)(void *buffer);

    /* Copies between a device buffer and host memory, and waits for that. */
    ucs_status_t (*copy_now)(void *buffer, void *host, size_t length, bool is_to_host);

    /* Waits for the copies of every queue in this process. */
    void (*wait_for_all)(void);

    /* Queues */

    /* Buffers with equal ids can share a queue. No id is used again after its queues are lost. */
    ucs_status_t (*queue_id)(const void *buffer, uint64_t *id_p);

    /* Opens a queue for the buffer's id, and pins the staging memory until the queue is closed. */
    ucs_status_t (*queue_open)(const void *buffer, void *staging, size_t length,
                               uct_accel_queue_h *queue_p);
    void (*queue_close)(uct_accel_queue_h queue);

    /* Whether the program has reset or destroyed what the queue was made in. */
    bool (*queue_is_lost)(uct_accel_queue_h queue);

    /* Each address is in device memory, or in the queue's staging memory. */
    ucs_status_t (*post_copy)(uct_accel_queue_h queue, void *dest, const void *source,
                              size_t length);

    /* Marks the end of the copies so far. Returns false if the queue has no room for a mark. */
    bool (*post_mark)(uct_accel_queue_h queue);

    /*
     * Returns UCS_INPROGRESS while the oldest mark has not been reached, unless it must wait.
     * Otherwise removes the mark, and returns the outcome of the copies before it.
     */
    ucs_status_t (*take_mark)(uct_accel_queue_h queue, bool must_wait);

    /* Adds 1 to an eventfd when the copies so far have ended. Returns false if it cannot. */
    bool (*post_wakeup)(uct_accel_queue_h queue, int fd);

    /* Keys. These are NULL if the vendor has none. */

    /* Makes a key, for other processes too with is_shared. Returns false if it cannot. */
    bool (*grant)(const void *buffer, size_t length, bool is_shared, uct_accel_key_t *key);

    /*
     * Waits for the copies that this process is making by the key. With stops_peers it waits for
     * those of other processes too, which needs none of their progress.
     */
    void (*revoke)(const uct_accel_key_t *key, bool stops_peers);

    /*
     * Gives the address at which a queue reaches a range of the key's buffer. Returns NULL if the
     * key is revoked or cannot be used. The first use of an allocation waits for its owner's
     * process, though not for its progress.
     */
    void *(*map)(uct_accel_queue_h queue, const uct_accel_key_t *key, uint64_t address,
                 size_t length, uct_accel_mapping_h *mapping_p);

    /* post_copy() with an address from map(). A revoked key gives UCS_ERR_INVALID_ADDR, unlogged.
     */
    ucs_status_t (*post_mapped_copy)(uct_accel_queue_h queue, uct_accel_mapping_h mapping,
                                     const uct_accel_key_t *key, void *dest, const void *source,
                                     size_t length);

    /* Drops the reference of map(). Returns whether the key has still not been revoked. */
    bool (*unmap)(uct_accel_mapping_h mapping, const uct_accel_key_t *key);

    /* For NICs. These are 0 or NULL if no NIC can reach the memory. */

    uint64_t pinned_types; /* those of memory_types that a NIC may register */

    /* If one of these files exists, the kernel pins this memory by its address. Ends with NULL. */
    const char *const *peer_memory_files;

    /* The GPU that this thread works with, if that is known yet. Starts nothing, logs nothing. */
    ucs_sys_device_t (*current_device)(void);

    /* Returns false for memory that must not be pinned. */
    bool (*find_extent)(const void *buffer, size_t length, uct_accel_extent_t *extent);

    /* Changes when the allocation at an address is freed. Takes any address, and logs nothing. */
    uint64_t (*allocation_id)(const void *address);

    /*
     * Returns a new dma-buf descriptor that covers a range of an extent, or -1. The range starts at
     * *offset_p in it. Logs nothing.
     */
    int (*open_dmabuf)(void *start, size_t length, size_t *offset_p);
} uct_accel_t;

/*
 * A module's entry point: loads the vendor's driver without starting it. It is not called again
 * once it has returned true. After false, dlerror() says why, unless the version was another's.
 */
typedef bool (*uct_accel_load_t)(unsigned ext_version, const uct_accel_t **accel_p);

/*
 * What every part of the model shares: the lock, the devices, the table of objects and the counts.
 *
 * One lock guards all state. The adapter thread holds it for a pass, and a client thread for a
 * command. Every function in this folder expects it held, unless its comment says otherwise.
 */
#ifndef MODEL_H
#define MODEL_H

#include "../mlx5_model.h"

#include <endian.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#define MODEL_EXPORT __attribute__((visibility("default")))

#define MODEL_MAX_DEVICES  6
#define MODEL_MAX_MESSAGE  (1u << 30)
#define MODEL_MAX_QUEUE    32768
#define MODEL_MAX_CQES     (1u << 22)
#define MODEL_MAX_READS    16
#define MODEL_MAX_SEND_WQE 1024
#define MODEL_MAX_RECV_WQE 512
#define MODEL_MTU          4096
#define MODEL_SEGMENT      16 /* the unit of a WQE's size */
#define MODEL_24_BITS      0xffffffu
#define MODEL_GID_PREFIX   0xfe80000000000000

/* Why the adapter refuses a WQE or a packet. A syndrome of 0 means that it does not. */
struct model_fault {
    uint8_t syndrome;
    const char *why;
};

#define MODEL_OK                 ((struct model_fault){0, NULL})
#define MODEL_FAULT(kind, words) ((struct model_fault){MLX5_CQE_SYNDROME_##kind##_ERR, words})

struct model_device {
    unsigned index;
    uint64_t guid;
    bool port_down, link_down;
    uint64_t delay_ns; /* of the WQEs that are posted to it */
    uint64_t late_ns;  /* from the placing of a write that it takes until that is visible */
    uint64_t counts[MLX5_MODEL_NUM_COUNTS];
};

/* In the order in which a closing context destroys them: users before what they use. */
enum model_kind {
    MODEL_QP,
    MODEL_SRQ,
    MODEL_CQ,
    MODEL_MR,
    MODEL_PD,
    MODEL_CHANNEL,
    MODEL_CONTEXT
};

/* The first member of every object. The id is also its handle, its number and most of its key. */
struct model_object {
    enum model_kind kind;
    uint32_t id;
    unsigned users; /* objects that must be destroyed before this one */
    struct model_context *context;
    uint64_t user_handle;  /* names the object in events */
    unsigned async_events; /* raised for it */
    LIST_ENTRY(model_object) in_bucket, in_kind;
};

struct model_context {
    struct model_object object;
    struct model_device *device;
    int async_queue; /* -1 until GET_CONTEXT */
    struct model_uar *uar;
    enum ibv_atomic_cap atomics;
};

static inline bool model_device_is_cut_off(const struct model_device *device)
{
    return device->port_down || device->link_down;
}

static inline uint64_t model_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint32_t model_round_up_pow2(uint32_t value)
{
    return value <= 1 ? 1 : 1u << (32 - __builtin_clz(value - 1));
}

static inline bool model_is_pow2(uint32_t value)
{
    return __builtin_popcount(value) == 1;
}

/* Reads a word of a doorbell record; pairs with the barrier that its driver put before it. */
static inline uint32_t model_read_record(const uint32_t *word)
{
    return be32toh(__atomic_load_n(word, __ATOMIC_ACQUIRE));
}

/* adapter.c; only the last needs the lock. */
void model_lock(void);
void model_unlock(void);
int model_adapter_attach(void);
void model_adapter_detach(void);
bool model_adapter_is_borrowed(void);
bool model_adapter_pass(void);

/* system.c; no lock needed. */
uint64_t model_now_ns(void);
void *model_map(int fd, size_t size);
void model_unmap(void *address, size_t size);
uint64_t model_setting(const char *name, uint64_t fallback);
void model_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* sysfs.c; no lock needed. */
int model_sysfs_node_device(const char *path);
const char *model_sysfs_redirect(const char *path, char *buffer);
uint64_t model_sysfs_guid(unsigned device);

/* object.c */
void *model_object_new(struct model_context *context, enum model_kind kind, size_t size);
void model_object_free(struct model_object *object);
void *model_object_find(enum model_kind kind, uint32_t id);
void *model_object_owned(const struct model_context *context, enum model_kind kind, uint32_t id);
struct model_object *model_object_first(enum model_kind kind);
void model_objects_forget(void);

/* The body must not free the object. */
#define MODEL_FOR_EACH(type, name, kind)                                                           \
    for (struct type * (name) = (struct type *)model_object_first(kind); (name) != NULL;           \
         (name) = (struct type *)LIST_NEXT(&(name)->object, in_kind))

/* device.c */
extern struct model_device model_devices[MODEL_MAX_DEVICES];
bool model_device_has_gid(const struct model_device *device, const uint8_t *gid);

/* context.c; these take the lock themselves, and only for a descriptor of the model's. */
int model_context_open(unsigned device, int flags);
struct model_context *model_context_of(int fd);
void model_descriptor_closing(int fd);

/* counts.c */
void model_count(const struct model_object *object, enum mlx5_model_count which, uint64_t amount);
void model_counts_write(void);
void model_counts_forget(void);

/* control.c */
void model_control_read_settings(void);
bool model_control_holds_sends(void);
bool model_control_holds_answers(void);
bool model_control_loses_datagram(void);
uint8_t model_control_fails_wqe(uint8_t opcode);
void model_control_note_wqe(struct model_device *device);
void model_control_watch_clock(void);
enum ibv_atomic_cap model_control_atomics(void);
uint64_t model_control_reorder_ns(void);

/* landing.c; queues.h has the rest. */
void model_landing_push_placed(const struct model_device *device);
void model_landing_push_all(const struct model_device *device);
bool model_landing_progress(void);
void model_landing_forget(void);

#endif

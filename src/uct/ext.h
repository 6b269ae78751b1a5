/*
 * What ucp needs from uct beyond UCX's public API. This is the only private header of uct that ucp
 * includes, and every handle in it is opaque. It is not installed, so libucp and libuct must come
 * from one build: uct_ext_is_compatible() checks that.
 *
 * An endpoint is one end of a two-way connection, named by the peer interface's id and a key. Two
 * interfaces that create endpoints to each other with the same key get the two ends of one
 * connection, even if they do so at the same moment. An endpoint to the interface's own id is both
 * ends. An end that the peer has opened has no owner until uct_ext_ep_create() claims it.
 *
 * Calls on an interface or an endpoint run on the thread that drives the worker.
 */
#pragma once

#include <uct/accel.h>
#include <uct/api/uct.h>

#include <ucs/config/settings.h>
#include <ucs/datastruct/curve.h>
#include <ucs/sys/compiler.h>

#include <stdbool.h>
#include <sys/uio.h>

BEGIN_C_DECLS

/* Changes whenever this header does. */
#define UCT_EXT_VERSION 3

/* The calls are weak symbols, so that libucp loads beside another libuct, and can report that. */
#define UCT_EXT __attribute__((weak))

UCT_EXT unsigned uct_ext_version(void);

static inline bool uct_ext_is_compatible(void)
{
    return uct_ext_version != NULL && uct_ext_version() == UCT_EXT_VERSION;
}

/* Accelerators. Any thread may call these. */

/*
 * Loads the modules whose drivers this host has, and gives a bit for each memory type that some
 * accelerator now has. Fails only if a resource has run out.
 */
UCT_EXT ucs_status_t uct_ext_accels_load(uint64_t *types_p);

/* Adds one for the ucp contexts that are created later. The table must last for ever. */
UCT_EXT ucs_status_t uct_ext_accel_add(const uct_accel_t *accel);

/* Returns NULL for host memory, and for a type that no accelerator has. */
UCT_EXT const uct_accel_t *uct_ext_accel(ucs_memory_type_t type);

/* Asks each accelerator that has one of these types. */
UCT_EXT ucs_memory_type_t uct_ext_accel_detect(uint64_t types, const void *buffer,
                                               ucs_sys_device_t *device_p);

/* Whether an address is now in the C library's first heap or the main stack, so is the host's. */
UCT_EXT bool uct_ext_is_heap_or_stack(const void *address);

/* Components */

typedef struct {
    const char *name;
    const ucs_settings_table_t *settings;    /* may be NULL */
    const ucs_settings_table_t *md_settings; /* of its component; may be NULL */
    bool is_fallback; /* it is wanted only on devices where no earlier transport is in use */
} uct_transport_info_t;

/* Describes a component's transports, best first. Returns false beyond the last index. */
UCT_EXT bool uct_ext_transport_query(uct_component_h component, unsigned index,
                                     uct_transport_info_t *info);

/* Why no transport can use an RDMA port, and what to do about it. */
typedef struct {
    char cause[384];
    const char *cure;
} uct_port_fault_t;

/* Takes one of the kernel's RDMA ports, as DEVICE:PORT. Returns false if a transport can use it. */
UCT_EXT bool uct_ext_explain_port(const char *port, uct_port_fault_t *fault);

/* The lists in UCX_TLS, UCX_NET_DEVICES and the like */

/* Whether UCX_TLS allows a transport, by its own name or by that of a group. */
UCT_EXT bool uct_ext_transport_is_allowed(const ucs_config_allow_list_t *list,
                                          const char *transport);

/* Logs and refuses an entry of UCX_TLS that is a transport neither of these nor of UCX. */
UCT_EXT ucs_status_t uct_ext_check_transports(const ucs_config_allow_list_t *list,
                                              const uct_component_h *components,
                                              unsigned component_count);

/* Returns bit i % 64 for each entry i of a device list that names this device. */
UCT_EXT uint64_t uct_ext_device_entries(const ucs_config_allow_list_t *list, const char *device);

/* Warns, once for the process, that an active RDMA port goes unused. */
UCT_EXT void uct_ext_warn_of_unused_port(const char *port, const char *cause, const char *cure);

/* Gives that warning if the two lists allow an active port that no transport can use. */
UCT_EXT void uct_ext_check_ports(const ucs_config_allow_list_t *transports,
                                 const ucs_config_allow_list_t *devices);

/* Memory domains (md). Any thread may use one. */

/*
 * A flag of uct_md_mem_reg(): the registration serves one transfer. It may then come from a cache,
 * cover more memory and rights than were asked for, and outlive uct_md_mem_dereg().
 */
#define UCT_MD_MEM_FLAG_TRANSIENT UCS_BIT(30)

typedef struct {
    uct_md_attr_t attr;
    uct_component_h component;
    uint64_t atomic_flags; /* of a NIC: the UCT_IFACE_FLAG_ATOMIC_* of its interfaces */
    ucs_linear_func_t transient_reg_cost; /* for a buffer that is used again and again */
    bool has_plain_keys; /* reaches any registered memory; rkeys below 256 bytes, no release */
    bool has_regions;    /* see uct_ext_region_open() */
} uct_md_info_t;

UCT_EXT void uct_ext_md_query(uct_md_h md, uct_md_info_t *info);

/*
 * uct_md_mem_reg() for memory of a known type, so that no driver is asked for that. The type must
 * be in the md's reg_mem_types. An md has the types of the accelerators that were loaded when it
 * was opened. Device memory gets no right to atomics, and writes to it keep no order. The first
 * failure with it is a warning.
 */
UCT_EXT ucs_status_t uct_ext_md_register(uct_md_h md, ucs_memory_type_t type, void *address,
                                         size_t length, unsigned flags, uct_mem_h *memh_p);

/* Whether a device leads only to this host's containers or virtual machines. */
UCT_EXT bool uct_ext_device_is_host_only(uct_md_h md, const char *device);

/* What the handle of an unpacked rkey points to, if the rkey has mapped a peer's memory. */
typedef struct {
    void *start, *end;
    const uint8_t *is_live; /* the owner clears it before it frees the memory */
} uct_mapping_t;

/* What a peer needs for uct_ext_ep_copy(). Only the md reads the fields. All zeros is no key. */
typedef struct {
    uint64_t generation_address;
    uint64_t generation; /* never 0 */
    uint64_t socket_name;
    uint64_t socket_token;
} uct_region_key_t;

/*
 * A region makes copies revocable where the system checks no key. Once it is closed, no copy with
 * its key writes any more, and no copy that is still reading succeeds.
 */
UCT_EXT ucs_status_t uct_ext_region_open(uct_md_h md, uct_region_key_t *key);
UCT_EXT void uct_ext_region_close(uct_md_h md, const uct_region_key_t *key);

/* Interfaces */

/* A CPU's speed changes as the data outgrows the caches, so a bandwidth is stated for this size. */
#define UCT_COSTS_NOMINAL_SIZE (512 * 1024UL)

static inline double uct_costs_nominal_bandwidth(const ucs_curve_t *times)
{
    return UCT_COSTS_NOMINAL_SIZE / ucs_curve_at(times, UCT_COSTS_NOMINAL_SIZE);
}

typedef struct {
    uct_iface_attr_t attr;
    uint64_t id;              /* random; the first 8 bytes of its address */
    const ucs_curve_t *times; /* of moving data once, by size; NULL if a device sets the pace */
    uint64_t memory_types;    /* a bit for each type that its puts and gets reach, on both sides */
    size_t max_sgl_count;     /* 0 unless it has uct_ext_ep_put_sgl() */
    bool is_byte_stream;      /* it has uct_ext_ep_send() */
    bool copies_by_cpu;       /* no device moves its data */
    bool device_checks_keys;  /* the target's device refuses an access with a wrong rkey */
    bool has_shared_word;     /* see uct_ext_ep_shared_word() */
    bool has_region_copy;     /* see uct_ext_ep_copy() */
} uct_iface_info_t;

UCT_EXT void uct_ext_iface_query(uct_iface_h iface, uct_iface_info_t *info);

/* How well an interface reaches a peer. Both sides should come to the same answer. */
typedef enum {
    UCT_REACH_NONE,
    UCT_REACH_ROUTED, /* probably, through a router */
    UCT_REACH_DIRECT
} uct_reach_t;

/* The addresses come from a peer, and may have any alignment. */
UCT_EXT uct_reach_t uct_ext_iface_reach(uct_iface_h iface, const void *device_address,
                                        const void *iface_address);

/* Lets a reachable peer access our memory, before there is an endpoint to it. */
UCT_EXT void uct_ext_iface_admit(uct_iface_h iface, const void *iface_address);

/* uct_iface_progress_enable() for both directions, but with a result. */
UCT_EXT ucs_status_t uct_ext_iface_enable_progress(uct_iface_h iface);

/* Says that the interface is about to close, so its endpoints' sends get no later progress call. */
UCT_EXT void uct_ext_iface_begin_close(uct_iface_h iface);

/* The id under which the rest of a long message arrives; see uct_ext_ep_send(). */
#define UCT_AM_ID_BODY (UCT_AM_ID_MAX - 1)

/*
 * Takes an active message, which is 8-byte aligned and valid until the handler returns. `owner` is
 * that of the source endpoint, or NULL if it has none.
 */
typedef void (*uct_handler_t)(void *owner, void *data, size_t length, uct_ep_h source, unsigned id);

typedef struct {
    uct_handler_t handlers[UCT_AM_ID_MAX];

    /*
     * Optional. Returns where the next *length bytes of the source's body belong, and may lower
     * *length; or returns NULL. A byte stream may read the bytes straight to that place. It then
     * calls leave_place, if that is set, and passes the bytes to the handler as usual.
     */
    void *(*place_body)(void *owner, uct_ep_h source, size_t *length);
    void (*leave_place)(void *owner, uct_ep_h source);

    void *arg; /* for uct_ext_ep_query() to give back */
} uct_receiver_t;

/* Replaces all the handlers of the public API. */
UCT_EXT void uct_ext_iface_set_receiver(uct_iface_h iface, const uct_receiver_t *receiver);

/* Endpoints. An endpoint takes no descriptor, ring or queue until it first sends or receives. */

/* Creates or claims the end with this key. The user data of the parameters is its owner. */
UCT_EXT ucs_status_t uct_ext_ep_create(const uct_ep_params_t *params, uint64_t key, uct_ep_h *ep_p);

/* Messages that still arrive on the endpoint then have no owner. */
UCT_EXT void uct_ext_ep_disown(uct_ep_h ep);

typedef struct {
    void *owner;
    void *receiver_arg;
    uint64_t peer_id;
    uint64_t key;
    const char *reason; /* the text of its failure */
    bool is_claimed;    /* false while only the peer has opened it */
} uct_ep_info_t;

UCT_EXT uct_ep_info_t uct_ext_ep_query(uct_ep_h ep);

/* The endpoint's failure, or UCS_OK. Messages that arrived before a failure are delivered first. */
UCT_EXT ucs_status_t uct_ext_ep_status(uct_ep_h ep);

/* Whether a send is sure to be refused until the next progress call. */
UCT_EXT bool uct_ext_ep_is_blocked(uct_ep_h ep);

/*
 * Starts the transport's handshake, if it has one. Returns UCS_OK once the peer's end exists, and
 * UCS_ERR_NO_RESOURCE until then. If the endpoint is destroyed after UCS_OK, the peer's end reaches
 * none of our memory any more.
 */
UCT_EXT ucs_status_t uct_ext_ep_connect(uct_ep_h ep);

/*
 * Sends a header of up to max_bcopy bytes, which is copied, and a body of any length, which the
 * transport uses until completion. UCS_OK means that all of it will leave without another progress
 * call; after UCS_INPROGRESS, comp says when.
 *
 * Up to max_bcopy bytes in all arrive as one message. Of more, the message has the header and any
 * part of the body, and the rest follows at once in messages of id UCT_AM_ID_BODY.
 */
UCT_EXT ucs_status_t uct_ext_ep_send(uct_ep_h ep, uint8_t id, const void *header,
                                     size_t header_length, const void *body, size_t body_length,
                                     uct_completion_t *comp);

#define UCT_TRAILER_MAX_MESSAGE 56

/*
 * An operation that takes effect after a list of puts, and shares their doorbell. It cannot be a
 * put, which adaptive routing could place before the others.
 */
typedef struct {
    enum {
        UCT_TRAILER_ADD,    /* an atomic add of `value` to a 64-bit word */
        UCT_TRAILER_MESSAGE /* an active message of up to UCT_TRAILER_MAX_MESSAGE bytes, copied */
    } kind;
    uint64_t address;
    uct_rkey_t rkey;
    uint64_t value;
    uint8_t id;
    const void *message;
    size_t length;
} uct_trailer_t;

/*
 * The arrays of uct_ep_put_sgl_zcopy(), and a trailer or NULL. With a trailer, memhs may be NULL
 * for one element of up to cap.put.max_bcopy bytes. That element is copied, the completion is not
 * used, and the result is UCS_OK.
 */
typedef struct {
    void *const *buffers;
    const size_t *lengths;
    const uct_mem_h *memhs;
    const uint64_t *addresses;
    const uct_rkey_t *rkeys;
    size_t count;
    const uct_trailer_t *trailer;
} uct_sgl_t;

/* Posts the whole list, or nothing. */
UCT_EXT ucs_status_t uct_ext_ep_put_sgl(uct_ep_h ep, const uct_sgl_t *sgl, uct_completion_t *comp);

/*
 * For an interface that reaches device memory: has the NIC read a byte of local memory, which
 * pushes the data of completed gets into the GPU that has the byte. Returns UCS_INPROGRESS or an
 * error.
 */
UCT_EXT ucs_status_t uct_ext_ep_read_local(uct_ep_h ep, void *address, uct_mem_h memh,
                                           uct_completion_t *comp);

/* A peer's region. The epoch starts as 0; the transport records in it when it last checked. */
typedef struct {
    uct_region_key_t key;
    uint64_t epoch;
} uct_remote_region_t;

/*
 * A put or get that is complete when it returns. Gives UCS_ERR_INVALID_ADDR if the region is
 * closed, UCS_ERR_CONNECTION_RESET if the peer has gone, UCS_ERR_UNSUPPORTED if this copy needs
 * another protocol, and UCS_ERR_IO_ERROR if all copies do.
 */
UCT_EXT ucs_status_t uct_ext_ep_copy(uct_ep_h ep, uct_remote_region_t *region,
                                     const struct iovec *local, size_t count, struct iovec remote,
                                     bool is_put);

#define UCT_SHARED_WORD_STOPPED UINT64_MAX

/*
 * Each end of a connection owns a word in memory that both ends share. Returns this end's word or
 * the peer's, or NULL until its owner has sent something. The word starts as 0. Destroying an end
 * stores UCT_SHARED_WORD_STOPPED in its word, ahead of all later stores of that thread.
 */
UCT_EXT uint64_t *uct_ext_ep_shared_word(uct_ep_h ep, bool own);

/*
 * For an interface with has_region_copy: a put that is complete when it returns. It writes nothing
 * once the peer has stopped `peer_word`, a shared word of another endpoint to the same peer.
 */
UCT_EXT ucs_status_t uct_ext_ep_put_revocable(uct_ep_h ep, uint64_t *peer_word, struct iovec local,
                                              uint64_t address);

/* A NIC's connection to itself, with an interface of its own. One thread at a time may use it. */
typedef struct uct_loopback uct_loopback_t;

/* Opening logs a failure. Closing takes NULL too. */
UCT_EXT ucs_status_t uct_ext_loopback_open(uct_md_h md, const uct_tl_resource_desc_t *resource,
                                           const uct_iface_config_t *config,
                                           uct_loopback_t **loopback_p);
UCT_EXT void uct_ext_loopback_close(uct_loopback_t *loopback);

/*
 * Has the NIC update a 64-bit word of this process's registered memory, and waits for the old
 * value. The update is atomic with those that peers make through the same NIC.
 */
UCT_EXT ucs_status_t uct_ext_loopback_atomic(uct_loopback_t *loopback, uct_mem_h memh,
                                             uint64_t address, uct_atomic_op_t op, uint64_t value,
                                             uint64_t compare, uint64_t *old);

/* Helpers that both layers use */

/* Ends one of the operations that a completion counts. */
UCS_INLINE void uct_completion_finish(uct_completion_t *comp, ucs_status_t status)
{
    uct_completion_update_status(comp, status);
    if (--comp->count == 0) {
        comp->func(comp);
    }
}

#define UCT_DIRECT_ATOMIC(word, op, value, compare)                                                \
    switch (op) {                                                                                  \
    case UCT_ATOMIC_OP_ADD:                                                                        \
        return __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST);                                  \
    case UCT_ATOMIC_OP_AND:                                                                        \
        return __atomic_fetch_and(word, value, __ATOMIC_SEQ_CST);                                  \
    case UCT_ATOMIC_OP_OR:                                                                         \
        return __atomic_fetch_or(word, value, __ATOMIC_SEQ_CST);                                   \
    case UCT_ATOMIC_OP_XOR:                                                                        \
        return __atomic_fetch_xor(word, value, __ATOMIC_SEQ_CST);                                  \
    case UCT_ATOMIC_OP_SWAP:                                                                       \
        return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST);                                 \
    default:                                                                                       \
        __atomic_compare_exchange_n(word, &(compare), value, false, __ATOMIC_SEQ_CST,              \
                                    __ATOMIC_SEQ_CST);                                             \
        return compare;                                                                            \
    }

/* Updates an aligned word of 4 or 8 bytes with the CPU's atomics, and returns its old value. */
UCS_INLINE uint64_t uct_direct_atomic(void *word, size_t size, uct_atomic_op_t op, uint64_t value,
                                      uint64_t compare)
{
    if (size == sizeof(uint32_t)) {
        uint32_t compare32 = compare;
        UCT_DIRECT_ATOMIC((uint32_t *)word, op, value, compare32)
    }
    UCT_DIRECT_ATOMIC((uint64_t *)word, op, value, compare)
}

END_C_DECLS

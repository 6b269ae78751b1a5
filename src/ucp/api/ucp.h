/*
 * UCP: tagged messages, active messages, streams, puts, gets and atomics over whichever
 * transports reach the peer best.
 *
 *     context -> worker -> endpoint
 *
 * Objects are destroyed in the reverse of that order. Operations advance only while their worker
 * is given ucp_worker_progress().
 *
 * A call that returns ucs_status_t gives UCS_OK or an error unless its comment says otherwise; for
 * ucs_status_ptr_t, see "Operations and requests". In a struct with a field_mask, the caller sets
 * the bits of the members that it has filled in, or wants filled in, and no other member is
 * touched; the enum of those bits comes just before the struct. Parameter structs, and the strings
 * and addresses in them, need not outlive the call.
 */
#ifndef UCP_H_
#define UCP_H_

#include <ucp/api/ucp_compat.h>
#include <ucp/api/ucp_def.h>
#include <ucp/api/ucp_version.h>

#include <ucs/config/types.h>
#include <ucs/memory/memory_type.h>
#include <ucs/sys/compiler_def.h>
#include <ucs/type/cpu_set.h>
#include <ucs/type/thread_mode.h>

#include <stdio.h>
#include <sys/socket.h>
#include <sys/types.h>

BEGIN_C_DECLS

/* ---- The library ---- */

/* The release of UCX that the loaded library stands in for. The string is static. */
void ucp_get_version(unsigned *major_version, unsigned *minor_version, unsigned *release_number);
const char *ucp_get_version_string(void);

enum ucp_lib_attr_field {
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = UCS_BIT(0)
};

typedef struct ucp_lib_attr {
    uint64_t field_mask;
    ucs_thread_mode_t max_thread_level; /* the most that a worker can be given */
} ucp_lib_attr_t;

/* Tells what the library can do. It needs no context. */
ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

/* ---- Configuration ---- */

/*
 * Reads the UCX_<NAME> settings from the environment and ucx.conf. With an `env_prefix`,
 * <env_prefix>_UCX_<NAME> overrides each. `filename` is ignored. The caller frees the result with
 * ucp_config_release(), at any time after ucp_init().
 */
ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p);
void ucp_config_release(ucp_config_t *config);

/*
 * Sets one value from text. `name` has no UCX_ prefix. A name that is not UCP's own is accepted,
 * and ucp_init() gives it to the transports, or warns that it is misspelt.
 */
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value);

/* Writes UCX_NAME=value lines, with the title and the comments if the flags ask for them. */
void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t print_flags);

/* ---- Contexts ---- */

/* The families of calls that a program will use. */
enum ucp_feature {
    UCP_FEATURE_TAG = UCS_BIT(0),
    UCP_FEATURE_RMA = UCS_BIT(1),
    UCP_FEATURE_AMO32 = UCS_BIT(2),
    UCP_FEATURE_AMO64 = UCS_BIT(3),
    UCP_FEATURE_WAKEUP = UCS_BIT(4), /* sleeping until an event */
    UCP_FEATURE_STREAM = UCS_BIT(5),
    UCP_FEATURE_AM = UCS_BIT(6),
    UCP_FEATURE_EXPORTED_MEMH = UCS_BIT(7), /* UCP_MEMH_PACK_FLAG_EXPORT */
    UCP_FEATURE_DEVICE = UCS_BIT(8)         /* device/ucp_host.h */
};

enum ucp_params_field {
    UCP_PARAM_FIELD_FEATURES = UCS_BIT(0),
    UCP_PARAM_FIELD_REQUEST_SIZE = UCS_BIT(1),
    UCP_PARAM_FIELD_REQUEST_INIT = UCS_BIT(2),
    UCP_PARAM_FIELD_REQUEST_CLEANUP = UCS_BIT(3),
    UCP_PARAM_FIELD_TAG_SENDER_MASK = UCS_BIT(4),
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = UCS_BIT(5),
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = UCS_BIT(6),
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = UCS_BIT(7),
    UCP_PARAM_FIELD_NAME = UCS_BIT(8),
    UCP_PARAM_FIELD_NODE_LOCAL_ID = UCS_BIT(9)
};

typedef struct ucp_params {
    uint64_t field_mask;
    uint64_t features;   /* ucp_feature; required */
    size_t request_size; /* bytes that the user owns at each request pointer */
    ucp_request_init_callback_t request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    uint64_t tag_sender_mask; /* the bits of a tag that tell senders apart */
    int mt_workers_shared;    /* nonzero if different threads use its workers */
    size_t estimated_num_eps; /* a hint: endpoints of each worker */
    size_t estimated_num_ppn; /* a hint: processes on this host */
    const char *name;
    size_t node_local_id; /* a hint: this process's index on its host */
} ucp_params_t;

/* ucp_init() for a program that was compiled against the given version of this header. */
ucs_status_t ucp_init_version(unsigned api_major_version, unsigned api_minor_version,
                              const ucp_params_t *params, const ucp_config_t *config,
                              ucp_context_h *context_p);

/* Finds the devices and creates a context. A NULL `config` stands for the environment's. */
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config,
                                    ucp_context_h *context_p)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context_p);
}

/* Destroys a context whose workers and mappings are gone. */
void ucp_cleanup(ucp_context_h context);

enum ucp_context_attr_field {
    UCP_ATTR_FIELD_REQUEST_SIZE = UCS_BIT(0),
    UCP_ATTR_FIELD_THREAD_MODE = UCS_BIT(1),
    UCP_ATTR_FIELD_MEMORY_TYPES = UCS_BIT(2),
    UCP_ATTR_FIELD_NAME = UCS_BIT(3),
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = UCS_BIT(4)
};

typedef struct ucp_context_attr {
    uint64_t field_mask;
    size_t request_size; /* bytes that the library needs in front of a request pointer */
    ucs_thread_mode_t thread_mode;
    uint64_t memory_types; /* UCS_BIT() of each type that buffers may have */
    char name[UCP_ENTITY_NAME_MAX];
    size_t device_counter_size;
} ucp_context_attr_t;

/* Reports on a context; `request_size` is for programs that bring their own requests. */
ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr);

/* Lists the context's memory domains, transports and devices. */
void ucp_context_print_info(ucp_context_h context, FILE *stream);

/* ---- Workers ---- */

typedef enum {
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = UCS_BIT(0) /* be silent about requests never freed */
} ucp_worker_flags_t;

enum ucp_worker_params_field {
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = UCS_BIT(0),
    UCP_WORKER_PARAM_FIELD_CPU_MASK = UCS_BIT(1),
    UCP_WORKER_PARAM_FIELD_EVENTS = UCS_BIT(2),
    UCP_WORKER_PARAM_FIELD_USER_DATA = UCS_BIT(3),
    UCP_WORKER_PARAM_FIELD_EVENT_FD = UCS_BIT(4),
    UCP_WORKER_PARAM_FIELD_FLAGS = UCS_BIT(5),
    UCP_WORKER_PARAM_FIELD_NAME = UCS_BIT(6),
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = UCS_BIT(7),
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = UCS_BIT(8)
};

typedef struct ucp_worker_params {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode; /* a wish, SINGLE by default; query for what was granted */
    ucs_cpu_set_t cpu_mask;        /* a hint: where the worker will be used from */
    unsigned events;               /* ucp_wakeup_event_t; any completion or arrival by default */
    void *user_data;               /* the epoll data of events reported to `event_fd` */
    int event_fd;                  /* the user's epoll set, in place of ucp_worker_get_efd() */
    uint64_t flags;                /* ucp_worker_flags_t */
    const char *name;
    size_t am_alignment; /* of active message data that a handler may keep */
    uint64_t client_id;  /* see UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID */
} ucp_worker_params_t;

/* Opens an interface on each of the context's devices. Endpoints and matching belong to it. */
ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p);

/* Destroys a worker, along with any endpoints that it still has. */
void ucp_worker_destroy(ucp_worker_h worker);

/* Advances the worker's operations and runs their callbacks. Nonzero if anything happened. */
unsigned ucp_worker_progress(ucp_worker_h worker);

typedef enum {
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = UCS_BIT(0) /* shorter: only for peers on other hosts */
} ucp_worker_address_flags_t;

enum ucp_worker_attr_field {
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = UCS_BIT(0),
    UCP_WORKER_ATTR_FIELD_ADDRESS = UCS_BIT(1), /* and address_length */
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = UCS_BIT(2),
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = UCS_BIT(3),
    UCP_WORKER_ATTR_FIELD_NAME = UCS_BIT(4),
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = UCS_BIT(5) /* max_debug_string */
};

typedef struct ucp_worker_attr {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode;
    uint32_t address_flags; /* in: ucp_worker_address_flags_t */
    ucp_address_t *address; /* the caller frees it with ucp_worker_release_address() */
    size_t address_length;
    size_t max_am_header;
    char name[UCP_ENTITY_NAME_MAX];
    size_t max_debug_string; /* enough for ucp_request_attr_t's debug_string */
} ucp_worker_attr_t;

/* Reports on a worker, and gives the address that peers make their endpoints from. */
ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr);

/* Frees such an address. Endpoints that were made from it are not affected. */
void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address);

/* Describes a worker, for people to read. */
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);

enum ucp_worker_address_attr_field {
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = UCS_BIT(0)
};

typedef struct ucp_worker_address_attr {
    uint64_t field_mask;
    uint64_t worker_uid; /* the same in every address of one worker */
} ucp_worker_address_attr_t;

/* Reads an address, which may be a peer's, without connecting to it. */
ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr);

/*
 * ---- Sleeping (UCP_FEATURE_WAKEUP) ----
 *
 * Call progress until it returns zero, then either ucp_worker_wait(), or ucp_worker_arm() and
 * poll() on the worker's descriptor. A wake-up may be spurious.
 */

/* Gives the descriptor that an event makes readable. The worker owns it. */
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);

/* Arms the descriptor. After UCS_ERR_BUSY do not sleep: call progress and arm again. */
ucs_status_t ucp_worker_arm(ucp_worker_h worker);

/* Blocks until there is an event or a signal. */
ucs_status_t ucp_worker_wait(ucp_worker_h worker);

/* From any thread: ends the worker's current sleep, or else its next one. */
ucs_status_t ucp_worker_signal(ucp_worker_h worker);

/* Lets the CPU idle until `address` is written, where it can. It may return at any time. */
void ucp_worker_wait_mem(ucp_worker_h worker, void *address);

/* ---- Datatypes: what `buffer` and `count` mean to an operation ---- */

/* A datatype has its class in the low bits, and what the class needs above them. */
enum ucp_dt_type {
    UCP_DATATYPE_CONTIG = 0,
    UCP_DATATYPE_STRIDED = 1, /* reserved */
    UCP_DATATYPE_IOV = 2,
    UCP_DATATYPE_SGL = 4,
    UCP_DATATYPE_GENERIC = 7,

    UCP_DATATYPE_SHIFT = 3,
    UCP_DATATYPE_CLASS_MASK = UCS_MASK(UCP_DATATYPE_SHIFT)
};

/* `count` adjacent elements of this many bytes. */
#define ucp_dt_make_contig(elem_size)                                                              \
    (((ucp_datatype_t)(elem_size) << UCP_DATATYPE_SHIFT) | UCP_DATATYPE_CONTIG)

/* An array of `count` ucp_dt_iov_t, which must last until the operation ends. */
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)

typedef struct ucp_dt_iov {
    void *buffer;
    size_t length; /* bytes; may be zero */
} ucp_dt_iov_t;

/*
 * `count` puts in one call: `buffer` is a ucp_dt_local_sgl_t, and the `remote` parameter is a
 * ucp_dt_remote_sgl_t with the same lengths. Their arrays must last until the operation ends.
 */
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

enum ucp_dt_local_sgl_field {
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = UCS_BIT(0),
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = UCS_BIT(1),
    UCP_DT_LOCAL_SGL_FIELD_MEMHS = UCS_BIT(2),
    UCP_DT_LOCAL_SGL_FIELD_COUNTS = UCS_BIT(3),
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = UCS_BIT(4)
};

typedef struct {
    uint64_t field_mask;
    void *const *buffers; /* all of one memory type */
    const size_t *lengths;
    const ucp_mem_h *memhs;
    const size_t *counts;  /* these two are not supported: blocks in each entry, */
    const size_t *strides; /* and bytes from one block to the next */
} ucp_dt_local_sgl_t;

enum ucp_dt_remote_sgl_field {
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = UCS_BIT(0),
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS = UCS_BIT(1),
    UCP_DT_REMOTE_SGL_FIELD_RKEYS = UCS_BIT(2)
};

typedef struct {
    uint64_t field_mask;
    const uint64_t *remote_addrs;
    const size_t *lengths;
    const ucp_rkey_h *rkeys;
} ucp_dt_remote_sgl_t;

/* A layout that the user's code turns into bytes and back. Offsets count packed bytes. */
typedef struct ucp_generic_dt_ops {
    /* One of these runs inside the call that starts an operation, and returns its state. */
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    void *(*start_unpack)(void *context, void *buffer, size_t count);

    /* The total, for a state of either kind. */
    size_t (*packed_size)(void *state);

    /* Returns how much it wrote, which may be less than `max_length`. */
    size_t (*pack)(void *state, size_t offset, void *dest, size_t max_length);

    /* An error ends the receive with that status. */
    ucs_status_t (*unpack)(void *state, size_t offset, const void *src, size_t length);

    /* Runs exactly once for each state, however the operation ends. */
    void (*finish)(void *state);
} ucp_generic_dt_ops_t;

/* Makes a datatype from a copy of `ops`. The caller frees it with ucp_dt_destroy(). */
ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype_p);
void ucp_dt_destroy(ucp_datatype_t datatype);

enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = UCS_BIT(0),
    UCP_DATATYPE_ATTR_FIELD_BUFFER = UCS_BIT(1),
    UCP_DATATYPE_ATTR_FIELD_COUNT = UCS_BIT(2)
};

typedef struct ucp_datatype_attr {
    uint64_t field_mask;
    size_t packed_size; /* out: the bytes that sending these elements would take */
    const void *buffer; /* in: not needed for a contiguous type */
    size_t count;       /* in: one by default */
} ucp_datatype_attr_t;

/* Works out the packed size of some elements of a datatype. */
ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);

/*
 * ---- Operations and requests ----
 *
 * A call that ends in _nbx never blocks. It returns one of:
 *
 *     NULL                  the operation is done; no callback will run
 *     UCS_PTR_IS_ERR(ptr)   it failed with UCS_PTR_STATUS(ptr); no callback will run
 *     a request             the callback will run once, when it ends
 *
 * Buffers are the library's until the operation ends. A request is the caller's to free, and
 * points at the area that ucp_params_t's request_size reserved for the user.
 */

typedef enum {
    UCP_OP_ATTR_FIELD_REQUEST = UCS_BIT(0),
    UCP_OP_ATTR_FIELD_CALLBACK = UCS_BIT(1),
    UCP_OP_ATTR_FIELD_USER_DATA = UCS_BIT(2),
    UCP_OP_ATTR_FIELD_DATATYPE = UCS_BIT(3),
    UCP_OP_ATTR_FIELD_FLAGS = UCS_BIT(4),
    UCP_OP_ATTR_FIELD_REPLY_BUFFER = UCS_BIT(5),
    UCP_OP_ATTR_FIELD_MEMORY_TYPE = UCS_BIT(6),
    UCP_OP_ATTR_FIELD_RECV_INFO = UCS_BIT(7),
    UCP_OP_ATTR_FIELD_MEMH = UCS_BIT(8),
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = UCS_BIT(9),
    UCP_OP_ATTR_FIELD_REMOTE = UCS_BIT(10),
    UCP_OP_ATTR_FIELD_REMOTE_COUNT = UCS_BIT(11),

    /* Return a request even if done at once; the callback may then run inside the call. */
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = UCS_BIT(16),
    /* Prefer freeing the buffer early to delivering early. */
    UCP_OP_ATTR_FLAG_FAST_CMPL = UCS_BIT(17),
    /* Never return a request: finish at once, or fail with UCS_ERR_NO_RESOURCE. */
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = UCS_BIT(18),
    /* Prefer the rate of many operations to the latency of this one. Not with FAST_CMPL. */
    UCP_OP_ATTR_FLAG_MULTI_SEND = UCS_BIT(19)
} ucp_op_attr_t;

typedef struct {
    uint32_t op_attr_mask; /* ucp_op_attr_t */
    uint32_t flags;        /* each call has its own */
    /*
     * The caller's memory to use as the request: the address just past ucp_context_attr_t's
     * request_size bytes. It is never passed to ucp_request_free().
     */
    void *request;
    union {
        ucp_send_nbx_callback_t send; /* for everything but the three receives */
        ucp_tag_recv_nbx_callback_t recv;
        ucp_stream_recv_nbx_callback_t recv_stream;
        ucp_am_recv_data_nbx_callback_t recv_am;
    } cb;
    ucp_datatype_t datatype;       /* bytes by default */
    void *user_data;               /* for the callback */
    void *reply_buffer;            /* makes an atomic fetch */
    ucs_memory_type_t memory_type; /* of the buffer, to spare detecting it */
    union {
        size_t *length;
        ucp_tag_recv_info_t *tag_info;
    } recv_info;                    /* filled by a receive that is done at once */
    ucp_mem_h memh;                 /* covers the buffer, to spare registering it */
    ucp_datatype_t remote_datatype; /* these three: see ucp_dt_make_sgl() */
    const void *remote;
    size_t remote_count;
} ucp_request_param_t;

/* Returns UCS_INPROGRESS, or how the operation ended. It does not call progress. */
ucs_status_t ucp_request_check_status(void *request);

/*
 * Ends with UCS_ERR_CANCELED a receive that has not matched, a tagged or active message that has
 * not begun to leave, or a tagged send that still waits for its match. The last needs the
 * receiver's progress. Others run on.
 */
void ucp_request_cancel(ucp_worker_h worker, void *request);

/* Gives up a request at any time. An unfinished operation runs on, but without its callback. */
void ucp_request_free(void *request);

typedef enum {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = UCS_BIT(0),
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = UCS_BIT(1),
    UCP_REQUEST_ATTR_FIELD_STATUS = UCS_BIT(2),
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = UCS_BIT(3)
} ucp_req_attr_field;

typedef struct {
    uint64_t field_mask;
    char *debug_string;       /* the caller's buffer, for a description in words */
    size_t debug_string_size; /* in: its size */
    ucs_status_t status;
    ucs_memory_type_t mem_type;
} ucp_request_attr_t;

/* Reports on a request that has not been freed. The string needs the bit of its size too. */
ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);

/* ---- Endpoints ---- */

enum ucp_ep_params_flags_field {
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = UCS_BIT(0), /* connect to the listener at `sockaddr` */
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = UCS_BIT(1),   /* to its own worker: not paired with itself */
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = UCS_BIT(2) /* show the listener the worker's client_id */
};

/* The bits of ucp_ep_params_t, which is in ucp_def.h. */
enum ucp_ep_params_field {
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = UCS_BIT(0),
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = UCS_BIT(1),
    UCP_EP_PARAM_FIELD_ERR_HANDLER = UCS_BIT(2),
    UCP_EP_PARAM_FIELD_USER_DATA = UCS_BIT(3),
    UCP_EP_PARAM_FIELD_SOCK_ADDR = UCS_BIT(4),
    UCP_EP_PARAM_FIELD_FLAGS = UCS_BIT(5),
    UCP_EP_PARAM_FIELD_CONN_REQUEST = UCS_BIT(6),
    UCP_EP_PARAM_FIELD_NAME = UCS_BIT(7),
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = UCS_BIT(8)
};

/*
 * Creates an endpoint without waiting for the peer; operations may be started on it at once.
 * UCS_ERR_UNREACHABLE means that no transport leads there.
 */
ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p);

typedef enum {
    UCP_EP_CLOSE_FLAG_FORCE = UCS_BIT(0) /* cancel its operations instead of flushing them */
} ucp_ep_close_flags_t;

/* Flushes and destroys an endpoint, failed or not. The handle is invalid from this call on. */
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

enum ucp_ep_attr_field {
    UCP_EP_ATTR_FIELD_NAME = UCS_BIT(0),
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = UCS_BIT(1),
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = UCS_BIT(2),
    UCP_EP_ATTR_FIELD_TRANSPORTS = UCS_BIT(3),
    UCP_EP_ATTR_FIELD_USER_DATA = UCS_BIT(4)
};

typedef struct ucp_ep_attr {
    uint64_t field_mask;
    char name[UCP_ENTITY_NAME_MAX];
    struct sockaddr_storage local_sockaddr; /* these two: only if made through a listener */
    struct sockaddr_storage remote_sockaddr;
    ucp_transports_t transports;
    void *user_data;
} ucp_ep_attr_t;

/* Reports on an endpoint. The caller gives the array that its transports are listed in. */
ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr);

/* Shows the endpoint's lanes, and the protocol chosen for each size. */
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);

typedef enum ucp_ep_perf_param_field {
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = UCS_BIT(0)
} ucp_ep_perf_param_field_t;

typedef struct {
    uint64_t field_mask;
    size_t message_size;
} ucp_ep_evaluate_perf_param_t;

typedef enum ucp_ep_perf_attr_field {
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = UCS_BIT(0)
} ucp_ep_perf_attr_field_t;

typedef struct {
    uint64_t field_mask;
    double estimated_time; /* seconds */
} ucp_ep_evaluate_perf_attr_t;

/* Predicts how long a message would take, without sending one. */
ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr);

/* ---- Listeners: connecting by socket address instead of exchanging worker addresses ---- */

enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = UCS_BIT(0),
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = UCS_BIT(1),
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = UCS_BIT(2)
};

typedef struct ucp_listener_params {
    uint64_t field_mask;
    ucs_sock_addr_t sockaddr;                     /* required; port 0 takes any free one */
    ucp_listener_accept_handler_t accept_handler; /* give one handler or the other */
    ucp_listener_conn_handler_t conn_handler;
} ucp_listener_params_t;

/* Starts listening; UCS_ERR_BUSY if the address is taken. */
ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p);

/* Stops listening. Endpoints that were accepted live on. */
void ucp_listener_destroy(ucp_listener_h listener);

enum ucp_listener_attr_field {
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = UCS_BIT(0)
};

typedef struct ucp_listener_attr {
    uint64_t field_mask;
    struct sockaddr_storage sockaddr; /* with the port that was really bound */
} ucp_listener_attr_t;

/* Tells where a listener listens. */
ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);

enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = UCS_BIT(0),
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = UCS_BIT(1)
};

typedef struct ucp_conn_request_attr {
    uint64_t field_mask;
    struct sockaddr_storage client_address;
    uint64_t client_id;
} ucp_conn_request_attr_t;

/* Tells who is connecting, before the request is accepted or rejected. */
ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr);

/* Consumes a request; the client's endpoint fails with UCS_ERR_REJECTED. */
ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request);

/*
 * ---- Tagged messages (UCP_FEATURE_TAG) ----
 *
 * A receive matches a message from any peer whose tag equals its own in the bits of `tag_mask`.
 * The oldest candidate wins, and one endpoint's messages are matched in the order sent.
 */

struct ucp_tag_recv_info {
    ucp_tag_t sender_tag;
    size_t length; /* bytes */
};

/*
 * Ends when the buffer is free again, which says nothing about delivery. It waits while the
 * receiver's UCX_UNEXPECTED_BUDGET is spent.
 */
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param);

/* Ends only when a receive has matched the message, too. */
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param);

/* Receives one message. One that does not fit is consumed with UCS_ERR_MESSAGE_TRUNCATED. */
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t tag_mask, const ucp_request_param_t *param);

/* ucp_request_check_status() for a tagged receive; fills `info` once it has ended. */
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);

/*
 * Looks among the messages that have arrived, without calling progress; NULL if none matches.
 * With `remove`, the message leaves matching and must be passed to ucp_tag_msg_recv_nbx().
 * Without it, the result only says that there is one.
 */
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask,
                                   int remove, ucp_tag_recv_info_t *info);

/* Receives a message that a probe removed, and consumes its handle. */
ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param);

/* ---- Active messages (UCP_FEATURE_AM); ucp_def.h has the handler's contract ---- */

enum ucp_am_cb_flags {
    UCP_AM_FLAG_WHOLE_MSG = UCS_BIT(0),      /* one call for each message, never for a fragment */
    UCP_AM_FLAG_PERSISTENT_DATA = UCS_BIT(1) /* the handler may always keep the data */
};

enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID = UCS_BIT(0),
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = UCS_BIT(1),
    UCP_AM_HANDLER_PARAM_FIELD_CB = UCS_BIT(2),
    UCP_AM_HANDLER_PARAM_FIELD_ARG = UCS_BIT(3)
};

typedef struct ucp_am_handler_param {
    uint64_t field_mask;
    unsigned id;               /* required; at most 65535 */
    uint32_t flags;            /* ucp_am_cb_flags */
    ucp_am_recv_callback_t cb; /* required; NULL clears the handler */
    void *arg;
} ucp_am_handler_param_t;

/* Sets or replaces the handler of an id. Progress calls it for each such message. */
ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param);

typedef enum {
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = UCS_BIT(0),
    UCP_AM_RECV_ATTR_FLAG_DATA = UCS_BIT(16),
    UCP_AM_RECV_ATTR_FLAG_RNDV = UCS_BIT(17)
} ucp_am_recv_attr_t;

struct ucp_am_recv_param {
    uint64_t recv_attr; /* ucp_am_recv_attr_t */
    ucp_ep_h reply_ep;  /* leads back to the sender */
};

/* In the flags of a ucp_am_callback_t. */
enum ucp_cb_param_flags {
    UCP_CB_PARAM_FLAG_DATA = UCS_BIT(0)
};

enum ucp_send_am_flags {
    UCP_AM_SEND_FLAG_REPLY = UCS_BIT(0),       /* give the handler a reply_ep */
    UCP_AM_SEND_FLAG_EAGER = UCS_BIT(1),       /* never use rendezvous */
    UCP_AM_SEND_FLAG_RNDV = UCS_BIT(2),        /* always use it */
    UCP_AM_SEND_FLAG_COPY_HEADER = UCS_BIT(3), /* the header need not outlive the call */

    UCP_AM_SEND_REPLY = UCP_AM_SEND_FLAG_REPLY
};

/*
 * Runs the peer's handler `id`, and ends when the buffers are free again. The header, of at most
 * max_am_header bytes, always reaches the handler, even if the payload is yet to be fetched.
 */
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count,
                                 const ucp_request_param_t *param);

/* Fetches a rendezvous payload, or unpacks kept data. Consumes `data_desc`, even on failure. */
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer,
                                      size_t count, const ucp_request_param_t *param);

/* Gives back the data or the descriptor that a handler kept. */
void ucp_am_data_release(ucp_worker_h worker, void *data);

/*
 * ---- Streams (UCP_FEATURE_STREAM) ----
 *
 * Ordered bytes with no boundaries, between two endpoints. The endpoints that two workers create
 * to each other pair up in order of creation.
 */

/* Ends when the buffer is free again. */
ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param);

typedef enum {
    UCP_STREAM_RECV_FLAG_WAITALL = UCS_BIT(0) /* end only when the buffer is full */
} ucp_stream_recv_flags_t;

/* Receives as many whole elements as have come, at least one. `*length` is set if done at once. */
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param);

/* ucp_request_check_status() for a stream receive; gives its bytes once it has ended. */
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p);

/*
 * Receives with no copy. Returns NULL if nothing has come, an error, or the address of `*length`
 * bytes that the caller gives back with ucp_stream_data_release().
 */
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length);
void ucp_stream_data_release(ucp_ep_h ep, void *data);

typedef struct ucp_stream_poll_ep {
    ucp_ep_h ep;
    void *user_data; /* the endpoint's */
    unsigned flags;  /* reserved */
    uint8_t reserved[16];
} ucp_stream_poll_ep_t;

/* Lists up to `max_eps` endpoints that have bytes to receive. Returns how many, or an error. */
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *poll_eps, size_t max_eps,
                               unsigned flags);

/* ---- Mapping memory ---- */

enum {
    UCP_MEM_MAP_NONBLOCK = UCS_BIT(0),       /* pages may be mapped on first use */
    UCP_MEM_MAP_ALLOCATE = UCS_BIT(1),       /* allocate it too; `address` is then a hint */
    UCP_MEM_MAP_FIXED = UCS_BIT(2),          /* allocate at exactly `address`, a page boundary */
    UCP_MEM_MAP_SYMMETRIC_RKEY = UCS_BIT(3), /* try for a key equal to those of other processes */
    UCP_MEM_MAP_LOCK = UCS_BIT(4)            /* pin every page now; not with NONBLOCK */
};

enum {
    UCP_MEM_MAP_PROT_LOCAL_READ = UCS_BIT(0),
    UCP_MEM_MAP_PROT_LOCAL_WRITE = UCS_BIT(1),
    UCP_MEM_MAP_PROT_REMOTE_READ = UCS_BIT(8),
    UCP_MEM_MAP_PROT_REMOTE_WRITE = UCS_BIT(9)
};

enum ucp_mem_map_params_field {
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS = UCS_BIT(0),
    UCP_MEM_MAP_PARAM_FIELD_LENGTH = UCS_BIT(1),
    UCP_MEM_MAP_PARAM_FIELD_FLAGS = UCS_BIT(2),
    UCP_MEM_MAP_PARAM_FIELD_PROT = UCS_BIT(3),
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = UCS_BIT(4),
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = UCS_BIT(5)
};

typedef struct ucp_mem_map_params {
    uint64_t field_mask;
    void *address;
    size_t length;  /* required, but may be zero */
    unsigned flags; /* UCP_MEM_MAP_* */
    unsigned prot;  /* UCP_MEM_MAP_PROT_*; all of them by default */
    ucs_memory_type_t memory_type;
    const void *exported_memh_buffer; /* in place of the rest: see UCP_MEMH_PACK_FLAG_EXPORT */
} ucp_mem_map_params_t;

/* Readies a region for zero-copy and for access by peers, through any worker of the context. */
ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p);

/* Undoes a mapping that nobody is using, and frees the memory if ucp_mem_map() allocated it. */
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);

/* Reports on a mapping; this is how to learn where memory was allocated. */
ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);

/* Shows how a region such as "4k" or "1m,host" would be allocated and mapped, by trying it. */
void ucp_mem_print_info(const char *mem_spec, ucp_context_h context, FILE *stream);

typedef enum ucp_mem_advice {
    UCP_MADV_NORMAL,
    UCP_MADV_WILLNEED /* fault in the pages of a NONBLOCK mapping */
} ucp_mem_advice_t;

enum ucp_mem_advise_params_field {
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = UCS_BIT(0),
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = UCS_BIT(1),
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = UCS_BIT(2)
};

typedef struct ucp_mem_advise_params {
    uint64_t field_mask;
    void *address;
    size_t length;
    ucp_mem_advice_t advice;
} ucp_mem_advise_params_t;

/* Hints at how part of a region will be used. Every member is required. */
ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params);

/* ---- Remote keys ---- */

enum ucp_memh_pack_flags {
    UCP_MEMH_PACK_FLAG_EXPORT = UCS_BIT(0) /* not a key, but input to a peer's ucp_mem_map() */
};

enum ucp_memh_pack_params_field {
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = UCS_BIT(0)
};

typedef struct ucp_memh_pack_params {
    uint64_t field_mask;
    uint64_t flags; /* ucp_memh_pack_flags */
} ucp_memh_pack_params_t;

typedef struct ucp_memh_buffer_release_params {
    uint64_t field_mask; /* zero */
} ucp_memh_buffer_release_params_t;

/* Packs a region's key for peers. The caller frees the bytes with ucp_memh_buffer_release(). */
ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **buffer_p,
                           size_t *buffer_size_p);
void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params);

/* Makes a key for use on `ep` from such bytes. Destroy it when idle, and before its worker. */
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey_p);
void ucp_rkey_destroy(ucp_rkey_h rkey);

/* Gives a pointer to `raddr` that lasts as long as the key; fails unless the memory is shared. */
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t raddr, void **addr_p);

typedef struct ucp_rkey_compare_params {
    uint64_t field_mask; /* zero */
} ucp_rkey_compare_params_t;

/* Orders two keys of one worker as strcmp() would. Equal keys can stand in for each other. */
ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h rkey1, ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *params, int *result);

/* ---- Puts, gets and atomics (UCP_FEATURE_RMA, UCP_FEATURE_AMO32, UCP_FEATURE_AMO64) ---- */

/* Ends when the buffer is free again. Only a flush shows that the data has landed. */
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);

/* Ends when the data is in the buffer. */
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);

typedef enum {
    UCP_ATOMIC_OP_ADD,
    UCP_ATOMIC_OP_SWAP,  /* needs a reply buffer */
    UCP_ATOMIC_OP_CSWAP, /* compares with the operand; the reply buffer brings the new value in */
    UCP_ATOMIC_OP_AND,
    UCP_ATOMIC_OP_OR,
    UCP_ATOMIC_OP_XOR,
    UCP_ATOMIC_OP_LAST
} ucp_atomic_op_t;

/*
 * Updates a naturally aligned remote word with the operand in `buffer`. `count` is 1, and the
 * datatype must be given: contiguous, of 4 or 8 bytes. With a reply buffer, the operation ends
 * when the old value is there; without one, only a flush shows that it has landed.
 */
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param);

/* On each endpoint, makes earlier puts, gets and atomics take effect before later ones. */
ucs_status_t ucp_worker_fence(ucp_worker_h worker);

/* End when every earlier put, get and atomic is complete, both here and at its target. */
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param);
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param);

END_C_DECLS

#endif

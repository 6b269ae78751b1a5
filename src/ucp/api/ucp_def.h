/* UCP's vocabulary: handles, callbacks, and the types that ucp.h shares with ucp_compat.h. */
#ifndef UCP_DEF_H_
#define UCP_DEF_H_

#include <ucs/config/types.h>
#include <ucs/memory/memory_type.h>
#include <ucs/sys/compiler_def.h>
#include <ucs/type/status.h>

#include <stddef.h>
#include <stdint.h>

/* Size of the name of a context, worker or endpoint, terminator included. */
#define UCP_ENTITY_NAME_MAX 32

/* What to pass as the target of a put whose targets are in a ucp_dt_remote_sgl_t. */
#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID        NULL

/* ---- Handles ---- */

typedef struct ucp_config ucp_config_t;
typedef struct ucp_context *ucp_context_h;           /* the devices in use, and mapped memory */
typedef struct ucp_worker *ucp_worker_h;             /* receives, and drives its endpoints */
typedef struct ucp_address ucp_address_t;            /* bytes that let a peer reach a worker */
typedef struct ucp_ep *ucp_ep_h;                     /* a path from one worker to another */
typedef struct ucp_listener *ucp_listener_h;         /* takes clients at a socket address */
typedef struct ucp_conn_request *ucp_conn_request_h; /* a client that awaits an answer */
typedef struct ucp_mem *ucp_mem_h;                   /* a mapped local region */
typedef struct ucp_rkey *ucp_rkey_h;                 /* the right to reach a peer's region */
typedef struct ucp_recv_desc *ucp_tag_message_h;     /* a message that a probe found */
typedef uint64_t ucp_tag_t;
typedef uint64_t ucp_datatype_t;

/* Lists of buffers for GPU code; see device/ucp_host.h. */
typedef struct ucp_device_local_mem_list *ucp_device_local_mem_list_h;
typedef struct ucp_device_remote_mem_list *ucp_device_remote_mem_list_h;

/* Laid out in ucp.h. */
typedef struct ucp_tag_recv_info ucp_tag_recv_info_t;
typedef struct ucp_am_recv_param ucp_am_recv_param_t;

/*
 * ---- Callbacks ----
 *
 * A callback may start operations and free requests, but must not call progress. What it gets by
 * pointer is valid only during the call, unless its comment gives a way to keep it.
 */

/* Set up and tear down the user's area of a request: once for each pooled object, not each use. */
typedef void (*ucp_request_init_callback_t)(void *request);
typedef void (*ucp_request_cleanup_callback_t)(void *request);

/* An operation has ended. `length` is the number of bytes received. */
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);
typedef void (*ucp_tag_recv_nbx_callback_t)(void *request, ucs_status_t status,
                                            const ucp_tag_recv_info_t *tag_info, void *user_data);
typedef void (*ucp_stream_recv_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                               void *user_data);
typedef void (*ucp_am_recv_data_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                                void *user_data);

/* The same for the calls of ucp_compat.h. */
typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);
typedef void (*ucp_tag_recv_callback_t)(void *request, ucs_status_t status,
                                        ucp_tag_recv_info_t *info);
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);

/*
 * Handles an active message with `length` bytes of payload. param->recv_attr says what `data` is:
 *
 *     neither flag   the payload, on loan for the call; return UCS_OK
 *     FLAG_DATA      the payload; UCS_INPROGRESS keeps it until ucp_am_data_release()
 *     FLAG_RNDV      a descriptor for ucp_am_recv_data_nbx(); UCS_INPROGRESS keeps it for later
 *
 * A rendezvous that is neither fetched nor kept is dropped, and its send ends with the status
 * that the handler returned.
 */
typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg, const void *header, size_t header_length,
                                               void *data, size_t length,
                                               const ucp_am_recv_param_t *param);

/* The older handler. It always gets the payload, and may keep it with UCP_CB_PARAM_FLAG_DATA. */
typedef ucs_status_t (*ucp_am_callback_t)(void *arg, void *data, size_t length, ucp_ep_h reply_ep,
                                          unsigned flags);

/* A client asks to connect. Pass the request to ucp_ep_create() or ucp_listener_reject(). */
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h conn_request, void *arg);

typedef struct ucp_listener_conn_handler {
    ucp_listener_conn_callback_t cb;
    void *arg;
} ucp_listener_conn_handler_t;

/* The older way: a client was accepted unasked, and the user now owns `ep`. */
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);

/* Runs once when an endpoint fails or its peer closes it. The user must still close `ep`. */
typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);

typedef struct ucp_err_handler {
    ucp_err_handler_cb_t cb;
    void *arg; /* ucp_ep_params_t's user_data takes its place if that is given */
} ucp_err_handler_t;

/* ---- Workers ---- */

/* What wakes a worker that sleeps. */
typedef enum ucp_wakeup_event_types {
    UCP_WAKEUP_RMA = UCS_BIT(0), /* the end of an operation of this kind */
    UCP_WAKEUP_AMO = UCS_BIT(1),
    UCP_WAKEUP_TAG_SEND = UCS_BIT(2),
    UCP_WAKEUP_TAG_RECV = UCS_BIT(3),
    UCP_WAKEUP_TX = UCS_BIT(10),  /* the end of any outgoing operation */
    UCP_WAKEUP_RX = UCS_BIT(11),  /* any arrival */
    UCP_WAKEUP_EDGE = UCS_BIT(16) /* only new events count, not those already waiting */
} ucp_wakeup_event_t;

/* ---- Endpoints ---- */

/* What the user needs when a peer fails. Both ends of a connection give the same mode. */
typedef enum {
    UCP_ERR_HANDLING_MODE_NONE,    /* nothing */
    UCP_ERR_HANDLING_MODE_PEER,    /* every request ends, and the handler is called */
    UCP_ERR_HANDLING_MODE_FAILOVER /* as PEER, once no other lane is left to try */
} ucp_err_handling_mode_t;

/* Name the peer by exactly one of `address`, `sockaddr` and `conn_request`. */
typedef struct ucp_ep_params {
    uint64_t field_mask; /* ucp_ep_params_field */
    const ucp_address_t *address;
    ucp_err_handling_mode_t err_mode;
    ucp_err_handler_t err_handler;
    void *user_data;
    unsigned flags;                  /* ucp_ep_params_flags_field */
    ucs_sock_addr_t sockaddr;        /* a listener's; needs UCP_EP_PARAMS_FLAGS_CLIENT_SERVER */
    ucp_conn_request_h conn_request; /* consumed, even if the call fails */
    const char *name;
    ucs_sock_addr_t local_sockaddr; /* for a client to bind to */
} ucp_ep_params_t;

/* One lane of an endpoint. The strings are the library's. */
typedef struct {
    const char *transport_name;
    const char *device_name;
} ucp_transport_entry_t;

typedef struct {
    ucp_transport_entry_t *entries; /* the caller's array */
    unsigned num_entries;           /* in: its capacity; out: how many were filled */
    size_t entry_size;              /* in: sizeof(ucp_transport_entry_t) */
} ucp_transports_t;

/* ---- Memory ---- */

enum ucp_mem_attr_field {
    UCP_MEM_ATTR_FIELD_ADDRESS = UCS_BIT(0),
    UCP_MEM_ATTR_FIELD_LENGTH = UCS_BIT(1),
    UCP_MEM_ATTR_FIELD_MEM_TYPE = UCS_BIT(2)
};

typedef struct ucp_mem_attr {
    uint64_t field_mask;
    void *address;
    size_t length; /* at least what was asked for */
    ucs_memory_type_t mem_type;
} ucp_mem_attr_t;

#endif

/*
 * The declarations that the files of the tcp transport share. Only the worker's thread uses a
 * field, unless its comment names the async thread or tx_lock.
 *
 * Two endpoints that connect to each other at the same time get two sockets. That is called a
 * "crossing", and tcp_wire.h tells how the two are merged into one.
 */
#pragma once

#include <uct/base/iface.h>
#include <uct/tcp/tcp_wire.h>

#include <ucs/async/listener.h>
#include <ucs/sys/fork.h>
#include <ucs/sys/socket.h>
#include <ucs/sys/sys.h>

#include <net/if.h>
#include <netinet/in.h>
#include <pthread.h>

#define UCT_TCP_MAX_IOV      16
#define UCT_TCP_MAX_BUSY     4 /* for more sockets, one epoll call beats a read of each */
#define UCT_TCP_SPARE_QUEUES 16
#define UCT_TCP_RX_BYTES     (3 * UCT_TCP_MAX_MESSAGE) /* a partial frame and a full segment */

/* How long closing waits for a live peer that reads nothing: see uct_tcp_iface_close_sockets(). */
#define UCT_TCP_SHORT_CLOSE_TIMEOUT_S 3
#define UCT_TCP_LONG_CLOSE_TIMEOUT_S  120

typedef struct {
    ucs_port_range_t ports;
    size_t sndbuf;
    size_t rcvbuf;
    int nodelay;
    int batch;
    double connect_timeout;
    char *keepidle; /* read when an interface opens */
    double bandwidth;
    uct_costs_t costs; /* of the loopback device */
} uct_tcp_settings_t;

typedef struct {
    char name[IF_NAMESIZE];
    uct_tcp_device_address_t address;
} uct_tcp_device_t;

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} uct_tcp_sockaddr_t;

typedef struct {
    char text[INET6_ADDRSTRLEN + sizeof(" port 65535")];
} uct_tcp_name_t;

/* The state of a wait for output to be acknowledged. No event reports that, so the wait polls. */
typedef struct {
    size_t least_output;
    ucs_time_t advanced_ns;
    ucs_time_t pause_ns;
} uct_tcp_wait_t;

typedef struct uct_tcp_ep uct_tcp_ep_t;
typedef struct uct_tcp_queue uct_tcp_queue_t;
typedef struct uct_tcp_flush uct_tcp_flush_t;

/* A socket moves down this list, and may skip states. Only PAUSED may go back, to OPEN. */
typedef enum {
    UCT_TCP_SOCKET_ACCEPTED,  /* the peer's hello is still to come */
    UCT_TCP_SOCKET_PARKED,    /* waits until an earlier connection with its key has ended */
    UCT_TCP_SOCKET_OPEN,      /* belongs to an endpoint */
    UCT_TCP_SOCKET_PAUSED,    /* belongs to an endpoint, which must read its other socket first */
    UCT_TCP_SOCKET_LINGERING, /* has no endpoint, and waits for its output's acknowledgement */
    UCT_TCP_SOCKET_CLOSED     /* freed once no batch of epoll events can refer to it */
} uct_tcp_socket_state_t;

typedef struct {
    int fd;
    uct_tcp_socket_state_t state;
    uct_tcp_ep_t *ep;
    uct_tcp_ep_t *moved_ep; /* while LINGERING, the endpoint whose old_tx this is */
    bool is_abandoned;      /* the program closed it with sends unfinished */
    uint32_t events;        /* what epoll watches it for; 0 if it is not in the set */
    unsigned streak;        /* polls with work since it turned busy, or since an arm */
    unsigned misses;        /* polls since the last one that found work */
    bool is_busy;           /* polled by every progress call */
    bool connecting;        /* has yet to send its first byte; changed under tx_lock */
    bool expects_body;      /* the next frames are likely to include a BODY */
    uint64_t body_left;
    char *stash; /* an incomplete incoming frame, or a lingering socket's unsent bytes */
    size_t stash_length;
    uct_tcp_hello_t hello;
    size_t hello_length;
    uct_tcp_sockaddr_t peer;
    ucs_pending_conn_t pending_conn; /* while ACCEPTED */
    ucs_list_link_t link;

    /* For tcp_silence.c, on the async thread. The worker uses only the last two, atomically. */
    uint32_t segments_heard;
    unsigned silent_checks;
    uint64_t traffic;     /* changes with each probe of ours and each segment of data */
    int peer_probes_seen; /* while the peer's window is full; -1 if they are too rare */
    bool was_unanswered;  /* a probe of ours was unanswered at the last check */
    uint16_t peer_probe_s;
    bool has_timed_out;
} uct_tcp_socket_t;

/* How far the two sockets of a crossing have been merged; see tcp_wire.h. */
typedef enum {
    UCT_TCP_MERGE_NONE,
    UCT_TCP_MERGE_INVITED,   /* to NONE when we have moved to the peer's socket */
    UCT_TCP_MERGE_PEER_MOVED /* to NONE when we have left the peer's socket */
} uct_tcp_merge_t;

/* While an endpoint has a queue, the async thread uses its tx, error and written, under tx_lock. */
struct uct_tcp_ep {
    uct_base_ep_t super;
    uct_tcp_socket_t *tx;   /* NULL until we first send, or the peer's hello arrives */
    uct_tcp_socket_t *rx;   /* differs from tx after a crossing, and in a connection to self */
    uct_tcp_queue_t *queue; /* only while bytes or completions wait */
    uint64_t round;         /* the interface's round at the last send */
    bool blocked;           /* the socket is full, so new sends get UCS_ERR_NO_RESOURCE */
    bool is_due;
    bool may_cross; /* we have connected, and have received nothing from the peer yet */
    uct_tcp_merge_t merge;
    int error; /* why the connection is lost; reported when rx has been read to its end */
    ucs_list_link_t due_link;
    uct_tcp_sockaddr_t peer;
    uint16_t peer_probe_s;

    /* These are positions in the byte stream: see tcp_queue.h. */
    uint64_t written;      /* by either thread, to our kernel */
    uint64_t acknowledged; /* by the peer's kernel, when we last checked */
    uint64_t flush_end;    /* what the latest flush waits for */
    uint64_t asked_at;     /* the end of the latest ASK_ACK */

    uct_tcp_socket_t *old_tx; /* our own socket of a crossing, while it lingers */
    bool has_lost_output;     /* old_tx has closed with bytes unacknowledged */
    bool is_flushing;
    ucs_list_link_t flushes; /* while is_flushing; oldest first */
    ucs_list_link_t flushing_link;
};

typedef struct {
    uct_base_iface_t super;
    uint64_t round;    /* counts progress calls */
    int64_t countdown; /* progress calls until the next routine epoll_wait() */
    unsigned busy_count;
    ucs_watch_t watch;
    ucs_list_link_t due;      /* endpoints with a batch to write or sends to complete */
    ucs_list_link_t flushing; /* endpoints that wait for an acknowledgement */
    bool armed;               /* the program may be asleep, so no send is batched */
    unsigned burst_sends;     /* recent sends that closely followed another */
    ucs_time_t written_ns;    /* when the worker last wrote to a socket */

    /* The async thread never blocks on this lock, so its holder may take any other lock. */
    pthread_mutex_t tx_lock;
    ucs_list_link_t queues;   /* those in use, under tx_lock */
    ucs_time_t send_alarm_ns; /* the alarm's present period, or 0; under tx_lock */
    ucs_alarm_t send_alarm;
    ucs_watch_timer_t flush_timer; /* its epoll tag is the interface */
    ucs_time_t asked_ns;           /* when the latest ASK_ACK was sent */

    uct_tcp_socket_t *busy[UCT_TCP_MAX_BUSY]; /* any entry may be NULL */
    unsigned interval;                        /* what countdown starts from */
    ucs_time_t polled_ns;
    char *buffer; /* UCT_TCP_RX_BYTES, which every socket reads into */
    uct_tcp_queue_t *spares[UCT_TCP_SPARE_QUEUES];
    unsigned spare_count;
    ucs_list_link_t sockets; /* changed under the alarm lock, since the async thread reads it */
    ucs_list_link_t closed;
    bool has_parked; /* some socket may be parked */
    bool may_unpark; /* a key has come free since a socket was parked */

    ucs_list_link_t link; /* in the list of tcp_exit.c */
    pid_t pid;            /* of the process that opened it */
    ucs_listener_t listener;
    uint16_t port;
    uint16_t probe_s;
    ucs_alarm_t silence_alarm;
    bool is_subnet_only; /* no route of the device leads off its subnet */
    uct_tcp_device_t device;
    uct_tcp_settings_t settings;
} uct_tcp_iface_t;

UCS_INLINE uct_tcp_iface_t *uct_tcp_ep_iface(const uct_tcp_ep_t *ep)
{
    return (uct_tcp_iface_t *)ep->super.super.iface;
}

/* tcp_device.c */
ucs_status_t uct_tcp_md_open(uct_component_h component, const char *name, const void *settings,
                             uct_md_h *md_p);
ucs_status_t uct_tcp_md_list_devices(uct_md_h md, uct_tl_resource_desc_t **list, unsigned *count);
const uct_tcp_device_t *uct_tcp_md_find_device(uct_md_h md, const char *name);
void uct_tcp_device_estimate(const uct_tcp_device_t *device, const uct_tcp_settings_t *settings,
                             uct_base_iface_t *iface);
void uct_tcp_iface_read_routes(uct_tcp_iface_t *iface);
uct_tcp_device_address_t uct_tcp_iface_device_address(const uct_tcp_iface_t *iface);
uct_reach_t uct_tcp_iface_reach(const uct_base_iface_t *iface, const void *device_address,
                                const void *iface_address);
uct_tcp_sockaddr_t uct_tcp_sockaddr(const uct_tcp_device_address_t *address, uint16_t port);
uct_tcp_name_t uct_tcp_sockaddr_name(const uct_tcp_sockaddr_t *address);

/* tcp_socket.c */
uct_tcp_socket_t *uct_tcp_socket_new(uct_tcp_iface_t *iface, int fd,
                                     const uct_tcp_sockaddr_t *peer);
void uct_tcp_socket_watch(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket);
void uct_tcp_socket_make_busy(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket);
void uct_tcp_socket_count_visit(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket, bool had_work);
bool uct_tcp_socket_stash(uct_tcp_socket_t *socket, const void *data, size_t length);
void uct_tcp_socket_retire(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket, const void *last_bytes,
                           size_t length);
void uct_tcp_socket_linger(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket);
void uct_tcp_socket_close(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket);
void uct_tcp_iface_free_closed(uct_tcp_iface_t *iface);
void uct_tcp_iface_close_sockets(uct_tcp_iface_t *iface);
uct_tcp_wait_t uct_tcp_wait_start(void);
/* Sleeps, a little longer at each call. Returns for how long the output has not shrunk. */
ucs_time_t uct_tcp_wait_pause(uct_tcp_wait_t *wait, size_t output);

/* tcp_exit.c */
void uct_tcp_iface_set_listed(uct_tcp_iface_t *iface, bool is_open);

/* tcp_connect.c */
ucs_status_t uct_tcp_iface_listen(uct_tcp_iface_t *iface);
unsigned uct_tcp_iface_accept(uct_tcp_iface_t *iface);
unsigned uct_tcp_socket_read_hello(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket);
unsigned uct_tcp_iface_unpark(uct_tcp_iface_t *iface);
void uct_tcp_socket_ended(uct_tcp_socket_t *socket, int error);
ucs_status_t uct_tcp_ep_claim(uct_base_ep_t *ep, const void *device_address,
                              const void *iface_address);
ucs_status_t uct_tcp_ep_start_connect(uct_tcp_ep_t *ep, uct_tcp_hello_t *hello);
void uct_tcp_ep_merge(uct_tcp_ep_t *ep);
void uct_tcp_ep_disconnect(uct_tcp_ep_t *ep, const void *last_bytes, size_t length,
                           bool is_abandoned);

/* tcp_silence.c */
ucs_time_t uct_tcp_iface_check_silence(ucs_alarm_t *alarm);
void uct_tcp_socket_set_listed(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket, bool is_open);

/* tcp_rx.c */
unsigned uct_tcp_socket_receive(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket);

/* tcp_queue.c; the rest is in tcp_queue.h */
ucs_time_t uct_tcp_iface_send_in_background(ucs_alarm_t *alarm);

/* tcp_flush.c */
ucs_status_t uct_tcp_ep_flush(uct_ep_h ep, unsigned flags, uct_completion_t *comp);
unsigned uct_tcp_iface_complete_flushes(uct_tcp_iface_t *iface);
void uct_tcp_iface_arm_for_flushes(uct_tcp_iface_t *iface);
void uct_tcp_ep_take_flushes(uct_tcp_ep_t *ep, ucs_list_link_t *list);
unsigned uct_tcp_finish_flushes(ucs_list_link_t *list);

/* tcp_tx.c. The caller of the first four functions holds tx_lock. */
void uct_tcp_ep_sync_with_queue(uct_tcp_ep_t *ep);
void uct_tcp_ep_schedule_or_release_queue(uct_tcp_ep_t *ep);
ucs_status_t uct_tcp_ep_drain(uct_tcp_ep_t *ep);
ucs_status_t uct_tcp_ep_send_word(uct_tcp_ep_t *ep, uct_tcp_frame_t frame);
ucs_status_t uct_tcp_ep_am_short(uct_ep_h ep, uint8_t id, uint64_t header, const void *payload,
                                 unsigned length);
ucs_status_t uct_tcp_ep_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov, size_t count);
ssize_t uct_tcp_ep_am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg,
                            unsigned flags);
ucs_status_t uct_tcp_ep_am_zcopy(uct_ep_h ep, uint8_t id, const void *header,
                                 unsigned header_length, const uct_iov_t *iov, size_t count,
                                 unsigned flags, uct_completion_t *comp);
ucs_status_t uct_tcp_ep_send(uct_ep_h ep, uint8_t id, const void *header, size_t header_length,
                             const void *body, size_t body_length, uct_completion_t *comp);
ucs_status_t uct_tcp_ep_connect(uct_base_ep_t *ep);
bool uct_tcp_ep_can_send(uct_base_ep_t *ep);
void uct_tcp_ep_stop(uct_base_ep_t *ep);
unsigned uct_tcp_ep_resume(uct_tcp_ep_t *ep);
void uct_tcp_iface_send_batches(uct_tcp_iface_t *iface);
unsigned uct_tcp_iface_complete(uct_tcp_iface_t *iface);

/* Notes that traffic is expected on a socket, so that progress polls it. */
UCS_INLINE void uct_tcp_socket_touch(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    socket->misses = 0;
    if (ucs_unlikely(!socket->is_busy)) {
        uct_tcp_socket_make_busy(iface, socket);
    }
}

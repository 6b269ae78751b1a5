/*
 * A listening tcp socket in a watch, and its guests: the connections that have yet to say who they
 * are. Anyone may connect, so guests are few and do not stay long. One that is turned out is only
 * shut down, and its owner finds that it has ended. The owner of the watch serialises all calls.
 *
 * A host ignores tcp connects while the listen backlog is full, and so looks dead. So the async
 * thread accepts whatever would fill more than half of it, and keeps that for the owner.
 */
#ifndef UCS_LISTENER_H
#define UCS_LISTENER_H

#include <ucs/async/watch.h>
#include <ucs/datastruct/list.h>
#include <ucs/time/time.h>

#include <sys/socket.h>

#define UCS_LISTENER_MAX_PENDING 16
#define UCS_LISTENER_TIMEOUT_NS  (10 * UCS_NSEC_PER_SEC)

/* For so long the kernel keeps a silent tcp connection to itself, at no cost to us. */
#define UCS_LISTENER_DEFER_S 3

typedef struct {
    int fd; /* the owner's, to close after ucs_listener_close() */
    ucs_watch_timer_t timer;
    bool is_paused;  /* the socket is not watched until the timer fires */
    bool is_stalled; /* by a shortage, and has said so */
    ucs_watch_t *watch;
    void *tag;
    ucs_time_t timeout_ns;
    ucs_list_link_t pending;  /* oldest first */
    ucs_list_link_t overflow; /* what the async thread has accepted, under the alarm lock */
} ucs_listener_t;

/* Zeroed, it is in no listener. */
typedef struct {
    ucs_listener_t *listener;
    ucs_list_link_t link;
    ucs_time_t deadline_ns;
    int fd;
} ucs_pending_conn_t;

/*
 * Binds and listens. At each event with this tag, the owner must accept until it gets -1.
 * Returns 0, or an errno with nothing to close.
 */
int ucs_listener_open(ucs_listener_t *listener, ucs_watch_t *watch, void *tag, int fd,
                      const void *address, socklen_t length);
void ucs_listener_close(ucs_listener_t *listener);

/* Returns a socket like those of ucs_socket_open(), or -1 if there is none for now. A shortage is
 * reported once, and the event comes again soon. */
int ucs_listener_accept(ucs_listener_t *listener, void *peer, socklen_t length);

/* Enter between two accepts. Leaving twice does no harm. */
void ucs_pending_conn_add(ucs_pending_conn_t *conn, ucs_listener_t *listener, int fd);
void ucs_pending_conn_remove(ucs_pending_conn_t *conn);

#endif

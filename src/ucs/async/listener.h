/*
 * A listening tcp socket in a watch, and its pending connections: those that have been accepted but
 * have not yet identified themselves. Anyone may connect, so pending connections are limited in
 * number and in time. The listener evicts one by shutting its socket down; the owner then sees the
 * end of the stream and closes it. The owner of the watch serialises all calls.
 *
 * A host ignores tcp connects while the listen backlog is full, and so looks dead to its peers. To
 * prevent that, the async thread accepts connections whenever the backlog is more than half full,
 * and queues them for the owner.
 */
#pragma once

#include <ucs/async/watch.h>
#include <ucs/datastruct/list.h>
#include <ucs/time/time.h>

#include <sys/socket.h>

#define UCS_LISTENER_MAX_PENDING 16
#define UCS_LISTENER_TIMEOUT_NS  (10 * UCS_NSEC_PER_SEC)

/* For this many seconds, the kernel does not let us accept a connection that has sent nothing. */
#define UCS_LISTENER_DEFER_S 3

typedef struct {
    int fd; /* the owner closes it after ucs_listener_close() */
    ucs_watch_timer_t timer;
    bool is_paused;  /* the socket is not watched until the timer fires */
    bool is_stalled; /* accept lacks descriptors or memory, and that has been logged */
    ucs_watch_t *watch;
    void *tag;
    ucs_time_t timeout_ns;
    ucs_list_link_t pending;  /* oldest first */
    ucs_list_link_t overflow; /* what the async thread has accepted, under the alarm lock */
} ucs_listener_t;

/* A zeroed struct belongs to no listener. */
typedef struct {
    ucs_listener_t *listener;
    ucs_list_link_t link;
    ucs_time_t deadline_ns;
    int fd;
} ucs_pending_conn_t;

/*
 * Binds and listens. At each event with this tag, the owner must accept until it gets -1. Returns 0
 * or an errno. After a failure, do not call ucs_listener_close().
 */
int ucs_listener_open(ucs_listener_t *listener, ucs_watch_t *watch, void *tag, int fd,
                      const void *address, socklen_t length);
void ucs_listener_close(ucs_listener_t *listener);

/*
 * Returns a socket like those of ucs_socket_open(), or -1 if there is none for now. If descriptors
 * or memory have run out, that is logged once, and the event is repeated soon.
 */
int ucs_listener_accept(ucs_listener_t *listener, void *peer, socklen_t length);

/* Add a connection before accepting the next one. Removing it twice does no harm. */
void ucs_pending_conn_add(ucs_pending_conn_t *conn, ucs_listener_t *listener, int fd);
void ucs_pending_conn_remove(ucs_pending_conn_t *conn);

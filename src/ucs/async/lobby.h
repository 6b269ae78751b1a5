/*
 * A listening tcp socket in a watch, and its guests: the connections that have yet to say who they
 * are. Anyone may connect, so guests are few and do not stay long. One that is turned out is only
 * shut down, and its owner finds that it has ended. The owner of the watch serialises all calls.
 *
 * A host ignores tcp connects while the listen backlog is full, and so looks dead. So the async
 * thread accepts whatever would fill more than half of it, and keeps that for the owner.
 */
#ifndef UCS_LOBBY_H
#define UCS_LOBBY_H

#include <ucs/async/watch.h>
#include <ucs/datastruct/list.h>
#include <ucs/time/time.h>

#include <sys/socket.h>

#define UCS_LOBBY_GUESTS      16
#define UCS_LOBBY_PATIENCE_NS (10 * UCS_NSEC_PER_SEC)

/* For so long the kernel keeps a silent tcp connection to itself, at no cost to us. */
#define UCS_LOBBY_DEFER_S 3

typedef struct {
    int fd; /* the owner's, to close after ucs_lobby_close() */
    ucs_watch_timer_t timer;
    bool is_shut;    /* the socket is not watched until the timer fires */
    bool is_stalled; /* by a shortage, and has said so */
    ucs_watch_t *watch;
    void *tag;
    ucs_time_t patience_ns;
    ucs_list_link_t guests;   /* oldest first */
    ucs_list_link_t overflow; /* what the async thread has accepted, under the alarm lock */
} ucs_lobby_t;

/* Zeroed, it is in no lobby. */
typedef struct {
    ucs_lobby_t *lobby;
    ucs_list_link_t link;
    ucs_time_t deadline_ns;
    int fd;
} ucs_guest_t;

/*
 * Binds and listens. At each event with this tag, the owner must accept until it gets -1.
 * Returns 0, or an errno with nothing to close.
 */
int ucs_lobby_open(ucs_lobby_t *lobby, ucs_watch_t *watch, void *tag, int fd, const void *address,
                   socklen_t length);
void ucs_lobby_close(ucs_lobby_t *lobby);

/* Returns a socket like those of ucs_socket_open(), or -1 if there is none for now. A shortage is
 * reported once, and the event comes again soon. */
int ucs_lobby_accept(ucs_lobby_t *lobby, void *peer, socklen_t length);

/* Enter between two accepts. Leaving twice does no harm. */
void ucs_guest_enter(ucs_guest_t *guest, ucs_lobby_t *lobby, int fd);
void ucs_guest_leave(ucs_guest_t *guest);

#endif

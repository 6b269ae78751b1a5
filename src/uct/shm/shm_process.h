/*
 * What all shm interfaces of a process share: the one descriptor for each peer process, and the
 * work that must go on while the program makes no call, which the async thread does.
 *
 * A process holds the only write end of a pipe, its lifeline. Peers hold a read end, which hangs up
 * when the process dies. They open that, and its inboxes, through /proc, which needs nothing of the
 * process. Where /proc does not let them, they ask its async thread for the descriptor and wait for
 * the answer, so that a descriptor is in flight only during that call.
 *
 * Any thread may call these. Each that can fail returns -1, NULL or false with errno set.
 */
#ifndef UCT_SHM_PROCESS_H
#define UCT_SHM_PROCESS_H

#include <uct/shm/shm_wire.h>

typedef struct uct_shm_process uct_shm_process_t;

/* Another process, or this one. It has a reference count. */
typedef struct uct_shm_peer uct_shm_peer_t;

/* An interface, as its process knows it. It gets a signal whenever a peer process has died. */
typedef struct {
    ucs_list_link_t link;
    uct_shm_process_t *process;
    uct_shm_iface_address_t address;
} uct_shm_member_t;

/* The member's address must be filled in but for the process. Logs a failure. */
ucs_status_t uct_shm_process_join(uct_shm_member_t *member);
void uct_shm_process_leave(uct_shm_member_t *member);

/* Whether the interface belongs to the process that forked this one. */
bool uct_shm_process_is_inherited(const uct_shm_member_t *member);

/* Has the async thread signal an interface within 100 ms, and again until that has worked. */
bool uct_shm_process_wake_later(const uct_shm_member_t *member, uint64_t iface_id);

uct_shm_peer_t *uct_shm_peer_get(const uct_shm_member_t *member,
                                 const uct_shm_process_address_t *address);
void uct_shm_peer_put(uct_shm_peer_t *peer);

/*
 * Opens the inbox of one of the peer's interfaces. errno is ECONNREFUSED if that has gone, and
 * EAGAIN if the peer has to be asked and does not answer now.
 */
int uct_shm_peer_open_inbox(uct_shm_peer_t *peer, const uct_shm_iface_address_t *address);

/* Starts to watch the peer's lifeline, unless that is done already. Repeat it after a failure. */
bool uct_shm_peer_watch(uct_shm_peer_t *peer);

/* What is known already. It makes no system call. */
bool uct_shm_peer_is_dead(const uct_shm_peer_t *peer);

#endif

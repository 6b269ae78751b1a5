/*
 * What all shm interfaces of a process share: one descriptor for each peer process, and the work
 * that the async thread does while the program makes no call.
 *
 * Each process holds the only write end of a pipe, its "lifeline". Its peers hold a read end, which
 * hangs up when the process dies. Peers open the lifeline and the inboxes through /proc, without
 * any help from their owner. Where /proc does not allow that, a peer asks the owner's async thread
 * for the descriptor and waits for the answer, so that a descriptor is in flight only during that
 * call.
 *
 * Any thread may call these functions. One that fails returns -1, NULL or false with errno set.
 */
#pragma once

#include <uct/shm/shm_wire.h>

typedef struct uct_shm_process uct_shm_process_t;

/* Another process, or this one. It has a reference count. */
typedef struct uct_shm_peer uct_shm_peer_t;

/* An interface's entry in its process. Each member gets a wake-up when a peer process has died. */
typedef struct {
    ucs_list_link_t link;
    uct_shm_process_t *process;
    uct_shm_iface_address_t address;
} uct_shm_member_t;

/* The caller fills in the member's address, except for `process`. A failure is logged. */
ucs_status_t uct_shm_process_join(uct_shm_member_t *member);
void uct_shm_process_leave(uct_shm_member_t *member);

/* Whether the interface belongs to the process that forked this one. */
bool uct_shm_process_is_inherited(const uct_shm_member_t *member);

/* Has the async thread wake an interface within 100 ms, and retry until that has worked. */
bool uct_shm_process_wake_later(const uct_shm_member_t *member, uint64_t iface_id);

uct_shm_peer_t *uct_shm_peer_get(const uct_shm_member_t *member,
                                 const uct_shm_process_address_t *address);
void uct_shm_peer_put(uct_shm_peer_t *peer);

/*
 * Opens the inbox of one of the peer's interfaces. errno is ECONNREFUSED if that interface has
 * gone, and EAGAIN if the peer has to be asked and does not answer in time.
 */
int uct_shm_peer_open_inbox(uct_shm_peer_t *peer, const uct_shm_iface_address_t *address);

/* Starts to watch the peer's lifeline, unless that is done already. Repeat it after a failure. */
bool uct_shm_peer_watch(uct_shm_peer_t *peer);

/* Whether the peer is already known to be dead. It makes no system call. */
bool uct_shm_peer_is_dead(const uct_shm_peer_t *peer);

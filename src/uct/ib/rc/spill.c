/*
 * Makes room in the receive queue while the program does not call progress.
 *
 * A send that was reported complete may still be in its sender's queue, refused for lack of a
 * receive buffer. The sender cannot close without losing it. Nor can it wait for the receiving
 * program, which may in turn be waiting for the sender. So it sends a note in a handshake datagram,
 * and the receiver's async thread "spills": it copies the messages that have arrived to the heap,
 * and posts their buffers again. The next progress call delivers the copies first.
 *
 * The worker takes no lock to receive. It sets is_receiving and then reads has_events. The async
 * thread sets has_events and then reads is_receiving, with a membarrier(2) in between that saves
 * the worker a fence. So either the async thread sees the worker and does not spill, or the worker
 * sees the flag and calls uct_rc_iface_handle_events(), which starts by taking the lock.
 */
#include <uct/ib/rc/iface.h>

#include <ucs/debug/log.h>

#include <linux/membarrier.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/*
 * The most messages that are spilled for senders that are not closing, and so could send for ever.
 * It is the number of receive buffers in UCX.
 */
#define UCT_RC_MAX_SPILLED 4096

typedef struct {
    ucs_list_link_t link;
    uint32_t qpn;
    uint32_t id;
    size_t length;
    char data[];
} uct_rc_spilled_t;

bool uct_rc_spill_add(uct_rc_iface_t *iface, uint32_t qpn, uint32_t id, const void *data,
                      size_t length)
{
    uct_rc_spilled_t *message = malloc(sizeof(*message) + length);
    if (message == NULL) {
        return false;
    }

    *message = (uct_rc_spilled_t){.qpn = qpn, .id = id, .length = length};
    memcpy(message->data, data, length);
    ucs_list_add_tail(&iface->conns.spilled, &message->link);
    iface->conns.num_spilled++;
    return true;
}

static bool uct_rc_fence_all_threads(void)
{
    return syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0 &&
           syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0;
}

ucs_status_t uct_rc_spill(uct_rc_iface_t *iface, bool is_sender_leaving)
{
    if (!is_sender_leaving && iface->conns.num_spilled >= UCT_RC_MAX_SPILLED) {
        return UCS_ERR_NO_RESOURCE;
    }

    uct_rc_iface_wake(iface);
    if (!uct_rc_fence_all_threads()) {
        ucs_diag("%s: cannot free receive buffers for a stalled peer: membarrier: %m",
                 iface->port.name);
        return UCS_ERR_UNSUPPORTED;
    }

    /* Pairs with the release in uct_rc_iface_end_receiving(). */
    if (__atomic_load_n(&iface->is_receiving, __ATOMIC_ACQUIRE)) {
        return UCS_ERR_BUSY;
    }
    return iface->datapath->spill_receives(iface) > 0 ? UCS_OK : UCS_ERR_NO_PROGRESS;
}

unsigned uct_rc_spill_deliver(uct_rc_iface_t *iface, ucs_list_link_t *spilled)
{
    uct_rc_spilled_t *message, *next;
    unsigned count = 0;

    ucs_list_for_each_safe (message, next, spilled, link) {
        uct_rc_iface_deliver(iface, uct_rc_iface_find_sender(iface, message->qpn), message->id,
                             message->data, message->length);
        free(message);
        count++;
    }
    return count;
}

void uct_rc_spill_cleanup(uct_rc_iface_t *iface)
{
    uct_rc_spilled_t *message, *next;

    ucs_list_for_each_safe (message, next, &iface->conns.spilled, link) {
        free(message);
    }
}

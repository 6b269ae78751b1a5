/*
 * An interface's UD queue pair, which carries the letters that make and end connections. A letter
 * may be lost. The owner serialises sends; receiving is for the async thread alone.
 */
#ifndef UCT_IB_MAILBOX_H
#define UCT_IB_MAILBOX_H

#include <uct/ib/base/port.h>

#define UCT_IB_MAILBOX_SENDS    64
#define UCT_IB_MAILBOX_RECEIVES 255

typedef struct {
    uct_ib_md_t *md;
    const uct_ib_port_t *port;
    struct ibv_comp_channel *channel; /* readable when letters have come */
    struct ibv_cq *send_cq;
    struct ibv_cq *recv_cq;
    struct ibv_qp *qp;
    struct ibv_mr *slots;
    unsigned max_sends;
    bool is_stuck;       /* a wait for a send ran out, so that no one waits again */
    unsigned num_posted; /* sends so far */
    unsigned num_sent;
    struct ibv_ah *paths[UCT_IB_MAILBOX_SENDS]; /* of the sends in flight */
} uct_ib_mailbox_t;

/* Starts from a zeroed struct, and logs a failure. Cleanup is due either way. */
ucs_status_t uct_ib_mailbox_init(uct_ib_mailbox_t *mailbox, uct_ib_md_t *md,
                                 const uct_ib_port_t *port, uint64_t iface_id);

/* Gives the last letters a moment to leave. */
void uct_ib_mailbox_cleanup(uct_ib_mailbox_t *mailbox);

/* Returns 0, or an errno value if the letter is lost already. */
int uct_ib_mailbox_send(uct_ib_mailbox_t *mailbox, const uct_ib_address_t *to,
                        const uct_ib_letter_t *letter);

/* Empties the channel, and hands each datagram to `read`. Returns false once the
 * device is gone. */
bool uct_ib_mailbox_collect(uct_ib_mailbox_t *mailbox,
                            void (*read)(void *arg, const void *bytes, size_t length), void *arg);

#endif

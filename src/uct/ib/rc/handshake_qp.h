/*
 * The handshake QP: an interface's UD queue pair, which carries the datagrams that open and close
 * connections. A datagram may be lost. The caller serialises sends, and only the async thread
 * receives.
 */
#pragma once

#include <uct/ib/device/port.h>
#include <uct/ib/rc/wire.h>

#define UCT_RC_HANDSHAKE_SENDS    64
#define UCT_RC_HANDSHAKE_RECEIVES 255

typedef struct {
    uct_ib_md_t *md;
    const uct_ib_port_t *port;
    struct ibv_comp_channel *channel; /* readable when datagrams have arrived */
    struct ibv_cq *send_cq;
    struct ibv_cq *recv_cq;
    struct ibv_qp *qp;
    struct ibv_mr *slots;
    unsigned max_sends;
    bool is_stuck;       /* a wait for a send has timed out, so later calls do not wait */
    unsigned num_posted; /* sends so far */
    unsigned num_sent;
    struct ibv_ah *address_handles[UCT_RC_HANDSHAKE_SENDS]; /* of the sends in flight */
} uct_rc_handshake_qp_t;

/* Starts from a zeroed struct, and logs a failure. Cleanup must be called even after a failure. */
ucs_status_t uct_rc_handshake_qp_init(uct_rc_handshake_qp_t *hqp, uct_ib_md_t *md,
                                      const uct_ib_port_t *port, uint64_t iface_id);

/* Waits briefly for the last datagrams to be sent. */
void uct_rc_handshake_qp_cleanup(uct_rc_handshake_qp_t *hqp);

/* Returns 0, or an errno value if the datagram could not be posted. */
int uct_rc_handshake_qp_send(uct_rc_handshake_qp_t *hqp, const uct_rc_address_t *to,
                             const uct_rc_datagram_t *datagram);

/* Passes each datagram that has arrived to `read`. Returns false if the device is gone. */
bool uct_rc_handshake_qp_receive(uct_rc_handshake_qp_t *hqp,
                                 void (*read)(void *arg, const void *bytes, size_t length),
                                 void *arg);

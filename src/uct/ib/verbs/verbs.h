/* rc_verbs: the RC data path that goes through libibverbs, on any device. A slot is a request. */
#pragma once

#include <uct/ib/rc/send.h>

/* The most that a request can carry. A device may allow less. */
#define UCT_VERBS_MAX_INLINE 512u
#define UCT_VERBS_MAX_PIECES 8

/* libibverbs cannot peek at a completion, so one that arming or a spill finds is kept here. */
typedef struct {
    bool is_valid;
    struct ibv_wc wc;
} uct_verbs_peeked_t;

typedef struct {
    uct_rc_iface_t super;
    uct_verbs_peeked_t peeked_send;
    uct_verbs_peeked_t peeked_receive;
} uct_verbs_iface_t;

typedef struct {
    uct_ib_sq_t super;
    struct ibv_qp *qp;
    pthread_mutex_t *doorbell_lock; /* NULL if the QP has a doorbell register of its own */
    bool is_broken; /* a post has failed; a later completion would wrongly acknowledge it */
} uct_verbs_sq_t;

/*
 * The wr_id of a send: its end in the queue, and its opcode, which a failed completion lacks. The
 * wr_id of a receive is the offset of its buffer.
 */
typedef union {
    uint64_t wr_id;
    struct {
        uint16_t end;
        uint8_t opcode;
        bool is_empty; /* a put of zero bytes */
    };
} uct_verbs_send_id_t;

/* ---- send.c ---- */

void uct_verbs_add_send_ops(uct_base_iface_t *iface);
void uct_verbs_post_nop(uct_ib_tx_t *tx, uct_ib_sq_t *sq, bool is_probe);

/* ---- progress.c ---- */

unsigned uct_verbs_iface_progress(uct_iface_h iface);
unsigned uct_verbs_poll_sends(uct_rc_iface_t *iface);
unsigned uct_verbs_poll_receives(uct_rc_iface_t *iface, unsigned max);
unsigned uct_verbs_spill_receives(uct_rc_iface_t *iface);
bool uct_verbs_arm(uct_rc_iface_t *iface, struct ibv_cq *cq, bool errors_only);
const char *uct_verbs_operation_text(uint64_t wr_id);

/* Gives the device its first receive buffers. Logs a failure. */
ucs_status_t uct_verbs_fill_receives(uct_rc_iface_t *iface);

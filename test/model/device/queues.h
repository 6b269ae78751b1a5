/* The adapter's view of the queues that live in the client's memory. */
#ifndef MODEL_QUEUES_H
#define MODEL_QUEUES_H

#include "memory.h"

#include <rdma/ib_user_verbs.h>

#define MODEL_REGISTER_SIZE 512
#define MODEL_MAX_REGISTERS 512  /* static ones, and as many dynamic ones, in a context */
#define MODEL_CQE_SOLICITED 0x02 /* in op_own */

struct model_channel {
    struct model_object object;
    int queue;
};

struct model_cq {
    struct model_object object;
    uint8_t *ring;
    uint32_t *record;
    uint32_t size, entry_size;
    uint32_t produced;
    uint32_t solicited; /* the value of `produced` after the last solicited CQE */
    bool ignores_overrun, overrun;
    struct model_channel *channel; /* or NULL */
    enum {
        MODEL_DISARMED,
        MODEL_ARMED_SOLICITED,
        MODEL_ARMED
    } armed;
    unsigned completion_events;
};

/* A QP's own receive ring, which is cyclic, or an SRQ's, which is a list. */
struct model_recv_ring {
    uint8_t *entries;
    const uint32_t *record;
    uint32_t size, stride;
    uint16_t taken;
};

struct model_srq {
    struct model_object object;
    struct model_object *pd;
    struct model_recv_ring ring;
    uint16_t head;
    uint32_t limit;
};

/* A receive WQE that has been taken from its ring, and not yet completed. */
struct model_receive {
    bool held;
    uint16_t counter;
    unsigned num_segments;
    struct mlx5_wqe_data_seg segments[MODEL_MAX_RECV_WQE / MODEL_SEGMENT];
};

/*
 * Positions count 64-byte blocks and wrap at 16 bits: reported <= oldest <= next <= posted.
 * WQEs stay in the ring, and are read again whenever they are needed.
 */
struct model_send_queue {
    const uint8_t *ring;
    const uint32_t *record;
    uint32_t size;
    uint16_t reported; /* a CQE has told the driver that all before this is free */
    uint16_t oldest;   /* the first WQE that is not complete */
    uint16_t next;     /* the first that is not wholly sent */
    uint16_t posted;
    uint16_t released; /* the first that a delay holds back */
    uint16_t delayed;  /* the end of those that it lets go at release_ns */
    uint64_t release_ns;
    uint16_t screened;    /* the first that has not been offered for an injected failure */
    uint8_t injected;     /* the syndrome with which the last screened WQE is to fail */
    uint32_t next_offset; /* bytes of `next` already sent */
    uint32_t oldest_psn, next_psn;
    unsigned reads;              /* and atomics, in flight */
    unsigned timeouts, rnr_naks; /* since the last success */
    uint64_t resume_ns;          /* the end of a wait to retry */
    bool exhausted;              /* that wait is the last */
};

struct model_qp {
    struct model_object object;
    enum ibv_qp_type type;
    enum ibv_qp_state state;
    struct ib_uverbs_modify_qp attr;
    struct ibv_qp_cap cap;
    struct model_object *pd;
    struct model_cq *send_cq, *recv_cq;
    struct model_srq *srq; /* or NULL */
    uint32_t user_index;
    bool signals_all, scatters_receives, scatters_results;

    /* Requester */
    struct model_send_queue sq;
    uint32_t attempt; /* grows at each retry and reset, so that late answers can be told */
    bool busy;        /* may have something to send or to flush */
    unsigned register_number;
    LIST_ENTRY(model_qp) on_page;

    /* Responder */
    struct model_recv_ring rq;
    struct model_receive receive;
    uint32_t expected_psn, expected_offset;
    bool established;
    uint64_t last_placed_ns; /* when the last write that took a detour is placed */
    unsigned burst_packets;  /* of writes, since none was waiting to be placed */
};

static inline struct model_device *model_qp_device(const struct model_qp *qp)
{
    return qp->object.context->device;
}

/* context.c */
struct model_channel *model_channel_of(int fd);
void model_channel_release(struct model_channel *channel);

/* events.c */
int model_event_queue_open(int *client_fd);
void model_event_raise(struct model_object *object, enum ibv_event_type type);
void model_event_raise_completion(struct model_cq *cq);
unsigned model_events_withdraw(struct model_object *object);
unsigned model_events_withdraw_completions(struct model_cq *cq);

/* cq.c */
void model_cq_free(struct model_object *object);
bool model_cq_can_hold(const struct model_cq *cq, uint32_t length);
void model_cq_push(struct model_cq *cq, const struct model_qp *qp, struct mlx5_cqe64 *cqe,
                   const uint8_t *payload);
void model_cq_push_error(const struct model_qp *qp, uint8_t cqe_opcode, uint8_t wqe_opcode,
                         uint16_t counter, uint8_t syndrome);
bool model_cqs_watch_arming(void);

/* receive.c */
void model_srq_free(struct model_object *object);
bool model_receive_take(struct model_qp *qp);
struct model_fault model_receive_resolve(const struct model_qp *qp, uint32_t length,
                                         struct model_pieces *pieces);
void model_receive_fail(struct model_qp *qp, uint8_t syndrome);
bool model_receive_flush(struct model_qp *qp);

/* landing.c. A write returns the time before which the requester must not see it acknowledged. */
uint64_t model_landing_write(struct model_qp *qp, uint8_t *target, const uint8_t *data,
                             uint32_t size);
void model_landing_push_qp(const struct model_qp *qp);

/* qp.c and qp_state.c */
void model_qp_free(struct model_object *object);
void model_qp_report(const struct model_qp *qp, const char *what, struct model_fault fault);
void model_qp_enter_error(struct model_qp *qp);

/* doorbell.c */
struct model_uar *model_uar_create(int fd);
void model_uar_destroy(struct model_uar *uar);
bool model_uar_configure(struct model_uar *uar, unsigned num_static, unsigned num_exclusive);
uint32_t model_uar_attach_static(struct model_qp *qp);
void model_uar_attach_dynamic(struct model_qp *qp, unsigned index);
void model_uar_detach(struct model_qp *qp);
bool model_doorbells_watch(void);

#endif

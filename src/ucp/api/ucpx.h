/* What Laneway adds to UCP. Stock UCX has none of it. */
#ifndef UCPX_H
#define UCPX_H

#include <ucp/api/ucp.h>

BEGIN_C_DECLS

/* ---- Put with signal. The context needs UCP_FEATURE_RMA and UCP_FEATURE_AMO64. ---- */

enum {
    UCPX_SIGNAL_ADD = 0,
    UCPX_SIGNAL_SET = 1
};

enum {
    /* Whoever sees the signal also sees every earlier put on the endpoint. */
    UCPX_SIGNAL_FLAG_STRONG = UCS_BIT(0)
};

typedef enum {
    UCPX_CMP_EQ,
    UCPX_CMP_NE,
    UCPX_CMP_GT,
    UCPX_CMP_GE,
    UCPX_CMP_LT,
    UCPX_CMP_LE
} ucpx_cmp_t;

/* An update of a word at the target. It is read only during the call that it is given to. */
typedef struct ucpx_signal {
    uint64_t remote_addr; /* any aligned 64-bit word of any mapped region */
    ucp_rkey_h rkey;      /* that region's key, which need not be the data's */
    uint64_t value;
    uint32_t op;    /* UCPX_SIGNAL_ADD or UCPX_SIGNAL_SET */
    uint32_t flags; /* 0 or UCPX_SIGNAL_FLAG_STRONG */
} ucpx_signal_t;

/* A row of signals that the target has mapped, as a peer knows it. */
typedef struct ucpx_signal_table {
    uint64_t remote_addr; /* of slot 0 */
    ucp_rkey_h rkey;
    size_t count;
    size_t stride; /* bytes from one slot to the next, a multiple of 8; 0 means 8 */
} ucpx_signal_table_t;

/*
 * ucp_put_nbx(), of any datatype, and then the signal: whoever sees the signal sees the data. If
 * the put is refused, the signal is not raised. A count of 0 sends the signal alone, and needs no
 * address or key for the data. Completion means that the buffer may be reused; a flush means that
 * the data and the signal are at the target.
 */
ucs_status_ptr_t ucpx_put_signal_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     uint64_t remote_addr, ucp_rkey_h rkey,
                                     const ucpx_signal_t *signal, const ucp_request_param_t *param);

/*
 * Aims a signal at a slot: sets its address and its key, and leaves the rest as it is. Returns
 * UCS_ERR_OUT_OF_RANGE for an index beyond the table. The target waits on, reads and resets the
 * slot by its own address, like any other signal.
 */
ucs_status_t ucpx_signal_at(const ucpx_signal_table_t *table, size_t index, ucpx_signal_t *signal);

/*
 * Drives the worker's progress until `*word cmp value` holds, comparing without sign. Returns
 * UCS_ERR_TIMED_OUT when the time is up. 0 looks once after one progress call; a negative or
 * infinite time waits for ever. Inside a callback it cannot wait, and returns UCS_ERR_BUSY.
 */
ucs_status_t ucpx_signal_wait(ucp_worker_h worker, const uint64_t *word, ucpx_cmp_t cmp,
                              uint64_t value, double timeout_seconds);

/* The word's value. The data of every put that has signalled it may be read afterwards. */
uint64_t ucpx_signal_read(const uint64_t *word);

/* Stores 0. No signal to the word may be under way. */
void ucpx_signal_reset(uint64_t *word);

/* ---- Protocol selection. ---- */

/*
 * Prints, for people to read, each protocol that an operation of this size could take: its
 * estimated time in parts, and why it wins, loses or is refused. The operation is tag, am, sync,
 * put or get, and may go on with ",multi" or ",fast" for those flags, ",iov" or ",memh" for such a
 * buffer, and a memory type such as ",cuda". Returns UCS_ERR_INVALID_PARAM for other words.
 */
ucs_status_t ucpx_ep_explain(ucp_ep_h ep, const char *operation, size_t size, FILE *stream);

END_C_DECLS

#endif

/* The target's side of put with signal: the public calls that read a signal and wait for it. */
#include <ucp/api/ucpx.h>
#include <ucp/core/worker.h>

#include <ucs/debug/log.h>
#include <ucs/time/time.h>

/* Progress calls between two looks at the clock. */
#define UCP_SIGNAL_WAIT_BATCH 32

/* Pairs with the release in ucp_signal_update(), or with a NIC's order of writes. */
uint64_t ucpx_signal_read(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

/* The store is a release, so that a peer that sees the 0 may overwrite data that we have read. */
void ucpx_signal_reset(uint64_t *word)
{
    __atomic_store_n(word, 0, __ATOMIC_RELEASE);
}

UCS_INLINE bool ucp_signal_compares(uint64_t seen, ucpx_cmp_t cmp, uint64_t value)
{
    /* A bit each for below, equal and above. */
    static const uint8_t accepted[] = {[UCPX_CMP_EQ] = 2, [UCPX_CMP_NE] = 5, [UCPX_CMP_GT] = 4,
                                       [UCPX_CMP_GE] = 6, [UCPX_CMP_LT] = 1, [UCPX_CMP_LE] = 3};

    return accepted[cmp] & UCS_BIT((seen >= value) + (seen > value));
}

ucs_status_t ucpx_signal_wait(ucp_worker_h worker, const uint64_t *word, ucpx_cmp_t cmp,
                              uint64_t value, double timeout_seconds)
{
    static const ucp_request_param_t no_hint;
    ucs_time_t deadline = 0;

    if ((unsigned)cmp > UCPX_CMP_LE || timeout_seconds != timeout_seconds) {
        ucs_error("a wait for a signal needs a known comparison, and a time that is a number");
        return UCS_ERR_INVALID_PARAM;
    }

    const ucs_memory_type_t type =
        ucp_memory_type_of(worker->context, word, sizeof(*word), &no_hint);
    for (unsigned calls = 0;; calls++) {
        ucs_status_t status = UCS_OK;
        uint64_t seen = 0;
        if (ucs_likely(type == UCS_MEMORY_TYPE_HOST)) {
            seen = ucpx_signal_read(word);
        } else {
            status =
                ucp_memory_copy_now(worker->context, type, (void *)word, &seen, sizeof(seen), true);
        }
        if (status != UCS_OK || ucp_signal_compares(seen, cmp, value)) {
            return status;
        }
        if (calls == 1 && timeout_seconds == 0) {
            return UCS_ERR_TIMED_OUT;
        }
        if (calls % UCP_SIGNAL_WAIT_BATCH == UCP_SIGNAL_WAIT_BATCH - 1) {
            ucs_time_t now = ucs_time_now_ns();
            deadline = deadline
                           ?: now + (timeout_seconds < 0 ? UCS_TIME_INFINITY
                                                         : ucs_time_from_sec(timeout_seconds));
            if (ucp_worker_is_in_callback(worker) || now >= deadline) {
                return now >= deadline ? UCS_ERR_TIMED_OUT : UCS_ERR_BUSY;
            }
        }
        ucp_worker_progress(worker);
    }
}

#include <ucp/rndv/share.h>

#include <ucp/core/bulk.h>
#include <ucp/core/lane.h>

/* Large enough that the system call is nothing, small enough that the sides finish together. */
#define UCP_SHARE_MAX_CHUNK (1024 * 1024UL)

/* A receiver that aborts waits for one write, which must therefore be short. */
#define UCP_SHARE_MAX_WRITE (8 * 1024 * 1024UL)

static uint64_t *ucp_share_word(ucp_ep_h ep, bool own)
{
    uct_base_ep_t *lane = uct_base_ep(ep->lanes[UCP_LANE_ORDERED]);
    if (lane == NULL || ep->route->key.is_loopback) {
        return NULL;
    }

    const uct_driver_t *driver = ucp_ep_iface(ep, UCP_LANE_ORDERED)->driver;
    return driver->ep_shared_word != NULL ? driver->ep_shared_word(lane, own) : NULL;
}

/* An even number of equal chunks, so that two sides of equal speed do equal work. */
uint32_t ucp_share_chunk_count(size_t length)
{
    return 2 * ((length - 1) / (2 * UCP_SHARE_MAX_CHUNK) + 1);
}

static size_t ucp_share_chunk_start(size_t length, uint32_t count, uint32_t index)
{
    return ucs_min(index * ucs_align_up(length / count + 1, UCS_CACHE_LINE), length);
}

bool ucp_share_open(ucp_ep_h ep, uint32_t *round_p)
{
    uint64_t *word = ucp_share_word(ep, true);
    if (word == NULL) {
        return false;
    }

    /* The message that tells the sender of the round also publishes this store. */
    *round_p = ++ep->round;
    __atomic_store_n(word, (uint64_t)ep->round << 32, __ATOMIC_RELAXED);
    return true;
}

/* The word only divides the work. The data is ordered by the messages that follow the copy. */
static bool ucp_share_claim(uint64_t *word, uint32_t round, uint32_t count)
{
    uint64_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);

    while (seen >> 32 == round && (uint32_t)seen < count) {
        if (__atomic_compare_exchange_n(word, &seen, seen + 1, true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED)) {
            return true;
        }
    }
    return false;
}

ucs_status_t ucp_share_put(ucp_request_t *request, size_t end, uct_completion_t *comp)
{
    ucp_ep_h ep = request->ep;
    bool is_by_cpu = ep->route->model.bulk.copies_by_cpu && !ep->route->key.is_loopback;
    uct_base_ep_t *lane = is_by_cpu ? uct_base_ep(ucp_lane_get(ep, ep->route->key.bulk)) : NULL;

    if (lane == NULL) {
        return ucp_bulk_move(request, true, end, comp);
    }

    lane->guard = (uct_shared_t *)ucp_share_word(ep, false);
    ucs_status_t status = lane->guard != NULL ? UCS_OK : UCS_ERR_UNSUPPORTED;
    for (size_t next = request->data.offset; status == UCS_OK && next < end;) {
        next = ucs_min(end, next + UCP_SHARE_MAX_WRITE);
        status = ucp_bulk_move(request, true, next, comp);
    }
    lane->guard = NULL;
    return status;
}

uint32_t ucp_share_copy(ucp_request_t *request, bool is_sender, uint32_t round,
                        ucs_status_t *status_p)
{
    uint64_t *word = ucp_share_word(request->ep, !is_sender);
    size_t length = request->data.length;
    uint32_t count = ucp_share_chunk_count(length);
    uint32_t claimed = 0;

    *status_p = UCS_OK;
    for (; word != NULL && claimed < count && ucp_share_claim(word, round, count); claimed++) {
        uint32_t index = is_sender ? count - 1 - claimed : claimed;
        if (*status_p == UCS_OK) {
            request->data.offset = ucp_share_chunk_start(length, count, index);
            size_t end = ucp_share_chunk_start(length, count, index + 1);
            *status_p = is_sender ? ucp_share_put(request, end, &request->holds)
                                  : ucp_bulk_move(request, false, end, &request->holds);
        }
    }
    request->data.offset = 0;
    return claimed;
}

bool ucp_share_is_revoked(ucp_ep_h ep)
{
    uint64_t *word = ucp_share_word(ep, false);

    /* Pairs with the fence in ep_stop: if the copy read a later write, this load sees the mark. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return word != NULL && __atomic_load_n(word, __ATOMIC_RELAXED) == UCT_SHARED_WORD_STOPPED;
}

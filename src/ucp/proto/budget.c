/* The receiver's side of flow control: renewing windows, and pausing senders. See flow.h. */
#include <ucp/proto/rndv.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <ucs/time/time.h>

/* A paused sender may overrun the limit by its window, so that is a small part of the limit. */
#define UCP_BUDGET_WINDOWS_IN_LIMIT 128
#define UCP_BUDGET_MIN_WINDOW       4096UL
#define UCP_BUDGET_MAX_WINDOW       (1UL << 30)

/* The budget is divided into slices. A sender is paused when it has added one beyond the budget. */
#define UCP_BUDGET_SLICES    64
#define UCP_BUDGET_MIN_SLICE 1024UL

/* A program that calls progress for this long without taking from the backlog is waiting for
 * something else. */
#define UCP_BUDGET_PATIENCE_NS (20 * UCS_NSEC_PER_MSEC)

static void ucp_budget_init(ucp_worker_h worker)
{
    const ucp_settings_t *settings = &worker->context->settings;
    ucp_budget_t *budget = ucp_budget(worker);

    budget->limit = settings->unexpected_limit != UCS_SIZE_AUTO ? settings->unexpected_limit
                                                                : ucs_sys_usable_memory() / 2;
    budget->size = ucs_min(settings->unexpected_budget, budget->limit);
    budget->slice = ucs_max(budget->size / UCP_BUDGET_SLICES, UCP_BUDGET_MIN_SLICE);
    budget->window =
        ucs_min(ucs_max(budget->limit / UCP_BUDGET_WINDOWS_IN_LIMIT, UCP_BUDGET_MIN_WINDOW),
                UCP_BUDGET_MAX_WINDOW);
    ucs_list_head_init(&budget->paused);
    ucs_list_head_init(&budget->user_descs);
    ucs_pool_init(&budget->small_descs, UCP_SMALL_DESC_SIZE, NULL, NULL);
}

static void ucp_budget_cleanup(ucp_worker_h worker)
{
    ucp_budget_t *budget = ucp_budget(worker);

    while (!ucs_list_is_empty(&budget->user_descs)) {
        ucp_desc_free(worker, ucs_list_extract_head(&budget->user_descs, ucp_recv_desc_t, link));
    }
    ucs_pool_cleanup(&budget->small_descs, NULL);
}

static bool ucp_budget_has_paused(const ucp_ep_t *ep)
{
    return ucp_flow(ep) != NULL && !ucs_list_is_empty(&ucp_flow(ep)->paused_link);
}

static ucp_flow_t *ucp_budget_longest_paused(const ucp_budget_t *budget)
{
    return ucs_list_head(&budget->paused, ucp_flow_t, paused_link);
}

static uint64_t ucp_flow_received(const ucp_flow_t *flow)
{
    return flow->allowance_end - flow->ep->allowance;
}

/* Advertises a new window. The next is due when half of this one has been used. */
static void ucp_flow_open_window(ucp_ep_h ep)
{
    ucp_flow_t *flow = ucp_flow(ep);
    uint64_t received = ucp_flow_received(flow);
    size_t window = ucp_budget(ep->worker)->window;

    ep->allowance = window / 2;
    flow->allowance_end = received + ep->allowance;
    flow->granted_end = received + window;
    flow->is_stopped = false;
    ucp_channel_reply(ep, UCP_WIRE_WINDOW, &flow->granted_end, sizeof(flow->granted_end));
}

bool ucp_flow_admit_and_renew(ucp_ep_h ep, size_t length)
{
    bool is_first = ucp_flow(ep) == NULL;
    ucp_flow_t *flow = ucp_flow_get(ep);

    if (flow == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory for flow control");
        return false;
    }
    if (is_first) {
        return ucp_flow_admit(ep, length);
    }

    uint64_t received = ucp_flow_received(flow);
    if (received >= flow->granted_end || length > PTRDIFF_MAX) {
        ucp_ep_fail_protocol(ep, "a message beyond its flow control window");
        return false;
    }
    ep->allowance = 0;
    flow->allowance_end = received + length + UCP_FLOW_OVERHEAD;
    if (!ucp_budget_has_paused(ep)) {
        ucp_flow_open_window(ep);
    }
    return !ucp_ep_has_failed(ep);
}

static size_t ucp_budget_cost(const ucp_recv_desc_t *desc)
{
    if (!(desc->flags & UCP_DESC_RTS)) {
        return UCP_FLOW_OVERHEAD + desc->length;
    }
    return UCP_FLOW_OVERHEAD + sizeof(ucp_wire_rts_t) + ucp_rndv_tail_length(ucp_rndv_kept(desc));
}

static bool ucp_budget_is_over_limit(const ucp_budget_t *budget)
{
    return budget->kept + budget->index_bytes > budget->limit;
}

/* Progress looks after all paused senders through the endpoint that has waited longest. */
static void ucp_budget_schedule(ucp_worker_h worker)
{
    if (ucs_unlikely(!ucs_list_is_empty(&ucp_budget(worker)->paused))) {
        ucp_ep_schedule(ucp_budget_longest_paused(ucp_budget(worker))->ep);
        ucp_wakeup_sleeper(worker);
    }
}

static void ucp_budget_tell(ucp_ep_h ep, uint64_t word)
{
    if (!ucp_flow(ep)->is_stopped) {
        ucp_flow(ep)->is_stopped = word == UCP_FLOW_STOP;
        ucp_channel_reply(ep, UCP_WIRE_WINDOW, &word, sizeof(word));
    }
}

static void ucp_budget_pause(ucp_ep_h ep, uint64_t word)
{
    ucp_budget_t *budget = ucp_budget(ep->worker);

    if (ucs_list_is_empty(&budget->paused)) {
        budget->taken = 0;
    }
    if (!ucp_budget_has_paused(ep)) {
        ucs_list_add_tail(&budget->paused, &ucp_flow(ep)->paused_link);
    }
    ucp_budget_tell(ep, word);
    ucp_budget_schedule(ep->worker);
}

/* Tells the paused senders that the program is still working through the backlog. */
static void ucp_budget_repeat_pauses(ucp_budget_t *budget)
{
    ucs_time_t now = ucs_time_now_ns();
    ucp_flow_t *flow;

    if (now >= budget->repeat_ns) {
        budget->repeat_ns = now + UCP_FLOW_PAUSE_NS / 4;
        ucs_list_for_each (flow, &budget->paused, paused_link) {
            ucp_budget_tell(flow->ep, UCP_FLOW_PAUSE);
        }
    }
}

void ucp_budget_keep(ucp_ep_h ep, ucp_recv_desc_t *desc)
{
    ucp_budget_t *budget = ucp_budget(ep->worker);
    size_t cost = ucp_budget_cost(desc);

    desc->flags |= UCP_DESC_BUDGETED;
    desc->slice = budget->slices;
    budget->kept += cost;
    budget->slice_used += cost;
    if (ucs_unlikely(budget->slice_used >= budget->slice)) {
        budget->slices += budget->slice_used / budget->slice;
        budget->slice_used %= budget->slice;
    }

    bool is_pacing = budget->kept > budget->size && budget->is_draining;
    ucp_flow(ep)->excess = is_pacing ? ucp_flow(ep)->excess + cost : 0;
    bool is_over_limit = ucp_budget_is_over_limit(budget);
    if (ucs_unlikely(is_over_limit) && !budget->has_warned) {
        budget->has_warned = true;
        ucs_warn("worker %s holds %zu bytes of messages that no receive has matched, so senders "
                 "wait until it receives some; raise UCX_UNEXPECTED_LIMIT to hold more",
                 ep->worker->name, budget->kept);
    }
    if (is_over_limit) {
        ucp_budget_pause(ep, UCP_FLOW_STOP);
    } else if (ucp_flow(ep)->excess >= budget->slice && !ucp_budget_has_paused(ep)) {
        ucp_budget_pause(ep, UCP_FLOW_PAUSE);
    }
}

static void ucp_budget_forget(ucp_ep_h ep)
{
    if (ucp_budget_has_paused(ep)) {
        ucs_list_del(&ucp_flow(ep)->paused_link);
        ucs_list_head_init(&ucp_flow(ep)->paused_link);
        ucp_budget_schedule(ep->worker);
    }
}

/* Opens the windows that are due, oldest first. Returns how many. */
static unsigned ucp_budget_resume(ucp_worker_h worker)
{
    ucp_budget_t *budget = ucp_budget(worker);
    unsigned count = 0;

    /* Over the limit, there is nothing for progress to do until a message is taken. */
    for (; !ucs_list_is_empty(&budget->paused) && !ucp_budget_is_over_limit(budget); count++) {
        ucp_flow_t *oldest = ucp_budget_longest_paused(budget);

        /* The program must take twice what a sender has added, so the backlog shrinks. */
        if (budget->kept > budget->size && budget->is_draining) {
            if (budget->taken < 2 * oldest->excess) {
                ucp_budget_repeat_pauses(budget);
                ucp_budget_schedule(worker);
                break;
            }
            budget->taken -= 2 * oldest->excess;
        }
        oldest->excess = 0;
        ucp_budget_forget(oldest->ep);
        ucp_flow_open_window(oldest->ep);
    }
    return count;
}

/* Senders resume from here too, since a program that finds its messages need not call progress. */
void ucp_budget_release(ucp_worker_h worker, const ucp_recv_desc_t *desc)
{
    ucp_budget_t *budget = ucp_budget(worker);
    size_t cost = ucp_budget_cost(desc);

    /* A program may take small messages that arrive a moment early, such as a barrier's, and leave
     * the backlog alone. So a message counts only if half a budget has been kept after it. */
    if ((uint16_t)(budget->slices - desc->slice) >= UCP_BUDGET_SLICES / 2) {
        budget->is_draining = true;
        budget->taken += cost;
        budget->deadline_ns = 0;
    }
    budget->kept -= cost;
    ucp_budget_resume(worker);
}

/* The time-out starts in progress, so it leaves out what the program computes after a receive. */
static unsigned ucp_budget_attend(ucp_worker_h worker)
{
    ucp_budget_t *budget = ucp_budget(worker);
    ucs_time_t now = ucs_time_now_ns();

    if (budget->deadline_ns == 0) {
        budget->deadline_ns = now + UCP_BUDGET_PATIENCE_NS;
    } else if (now >= budget->deadline_ns) {
        budget->is_draining = false;
    }
    return ucp_budget_resume(worker);
}

/* A program that sleeps is not working through the backlog. */
static void ucp_budget_on_sleep(ucp_worker_h worker)
{
    ucp_budget(worker)->is_draining = false;
}

static unsigned ucp_flow_attend(ucp_ep_h ep)
{
    if (ucp_flow(ep) != NULL && ucp_flow(ep)->resume_ns != 0) {
        ep->flags &= ~UCP_EP_STALLED; /* no event ends the peer's pause */
    }
    return ucp_budget_has_paused(ep) ? ucp_budget_attend(ep->worker) : 0;
}

static void ucp_flow_on_disconnect(ucp_ep_h ep)
{
    ucp_budget_forget(ep);
    ucp_ep_free_state(ep, UCP_SLOT_FLOW);
    ep->credit = ep->allowance = 0;
}

const ucp_feature_t ucp_flow_feature = {
    .messages =
        UCP_MESSAGES({UCP_WIRE_WINDOW, ucp_flow_on_window, .head_length = sizeof(uint64_t)}),
    .worker_size = sizeof(ucp_budget_t),
    .worker_init = ucp_budget_init,
    .worker_cleanup = ucp_budget_cleanup,
    .worker_sleep = ucp_budget_on_sleep,
    .ep_attend = ucp_flow_attend,
    .on_ep = {
        [UCP_EP_ON_DISCONNECT] = ucp_flow_on_disconnect, [UCP_EP_ON_ABORT] = ucp_budget_forget}};

/* The sender's side of the budget: its credit, and the tagged sends that wait for more. */
#include <ucp/flow/flow.h>

#include <ucp/core/bulk.h>
#include <ucp/proto/message.h>

#include <ucs/debug/log.h>

#include <stdlib.h>

/* The data of a descriptor in the backlog. */
typedef struct {
    ucp_request_t *request;
    uint64_t sequence;
    ucp_send_state_t send; /* which an offer overwrites */
    size_t cost;
    bool is_cancelled;
} ucp_held_t;

/* It lasts until its last message has left the queue of replies, so that none is overtaken. */
typedef struct ucp_backlog {
    ucp_matcher_t matcher; /* the sends, as if they were unexpected messages */
    ucs_list_link_t flushes;
    uint64_t next_sequence;
    ucp_recv_desc_t *offered;
    bool was_searched; /* since we last told the receiver that there is news */
} ucp_backlog_t;

static ucp_held_t *ucp_held(ucp_recv_desc_t *desc)
{
    return (ucp_held_t *)desc->data;
}

/* The fast path sees only `credit`. With a backlog that is 0, and all of it is in the reserve. */
static size_t ucp_flow_total(const ucp_flow_t *flow)
{
    return flow->credit + flow->reserve;
}

static void ucp_flow_want(ucp_ep_h ep, ucp_channel_t channel, size_t need)
{
    ucp_flow_t *flow = &ep->flow[channel];
    ucp_wire_want_t want = {channel, need};

    if (!flow->is_asking) {
        flow->is_asking = true;
        flow->is_refused = false;
        ucp_ep_reply(ep, UCP_WIRE_WANT, &want, sizeof(want));
    }
}

bool ucp_flow_spend(ucp_ep_h ep, ucp_channel_t channel, size_t cost)
{
    ucp_flow_t *flow = &ep->flow[channel];

    if (ucs_unlikely(cost > flow->credit)) {
        if (cost > ucp_flow_total(flow) || (channel == UCP_CHANNEL_TAG && ep->backlog != NULL)) {
            return false;
        }
        flow->credit += flow->reserve;
        flow->reserve = 0;
        ucp_flow_want(ep, channel, 0);
    }
    flow->credit -= cost;
    return true;
}

void ucp_flow_refund(ucp_ep_h ep, ucp_channel_t channel, size_t cost)
{
    bool is_held = channel == UCP_CHANNEL_TAG && ep->backlog != NULL;
    *(is_held ? &ep->flow[channel].reserve : &ep->flow[channel].credit) += cost;
}

bool ucp_flow_affords(ucp_ep_h ep, size_t cost)
{
    if (ep->backlog != NULL) {
        return false;
    }
    if (cost > ucp_flow_total(&ep->flow[UCP_CHANNEL_TAG])) {
        ucp_flow_want(ep, UCP_CHANNEL_TAG, 0);
        return false;
    }
    return true;
}

ucs_status_t ucp_flow_starve(ucp_ep_h ep, size_t cost)
{
    if (ep->backlog == NULL && !ep->flow[UCP_CHANNEL_TAG].is_refused) {
        ucp_flow_want(ep, UCP_CHANNEL_TAG, cost);
    }
    return UCS_ERR_NO_RESOURCE;
}

size_t ucp_flow_spend_on_stream(ucp_ep_h ep, size_t length, bool all_or_none)
{
    ucp_flow_t *flow = &ep->flow[UCP_CHANNEL_STREAM];
    size_t room = ucp_flow_total(flow) - ucs_min(ucp_flow_total(flow), (size_t)UCP_FLOW_OVERHEAD);
    size_t least = all_or_none ? length : UCP_FRAGMENT_ALIGN;

    length = length <= room ? length : all_or_none ? 0 : ucs_align_down(room, UCP_FRAGMENT_ALIGN);
    if (length > 0) {
        ucp_flow_spend(ep, UCP_CHANNEL_STREAM, UCP_FLOW_OVERHEAD + length);
    } else if (!flow->is_refused) {
        ucp_flow_want(ep, UCP_CHANNEL_STREAM, UCP_FLOW_OVERHEAD + least);
    }
    return length;
}

/* Half is kept back, so that we ask for more while there is still some to go on with. */
static void ucp_flow_set_total(ucp_ep_h ep, ucp_channel_t channel, size_t total, bool may_ask)
{
    ucp_flow_t *flow = &ep->flow[channel];

    flow->reserve = channel == UCP_CHANNEL_TAG && ep->backlog != NULL ? total
                    : may_ask                                         ? total / 2
                                                                      : 0;
    flow->credit = total - flow->reserve;
}

void ucp_flow_on_credit(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_credit_t *credit = &head->credit;

    if (credit->channel >= UCP_CHANNEL_COUNT) {
        ucp_ep_fail_protocol(ep, "credit of no known kind");
        return;
    }
    ucp_flow_t *flow = &ep->flow[credit->channel];
    flow->is_asking &= !credit->is_answer;
    flow->is_refused = credit->is_throttled && !flow->has_news;
    flow->has_news &= !credit->is_answer;
    ucp_flow_set_total(ep, credit->channel, ucp_flow_total(flow) + credit->bytes,
                       credit->bytes > 0);
    ucp_ep_schedule(ep);
}

/* The receiver must hear again: there is another message for it to ask for, or another need. */
static void ucp_backlog_note_news(ucp_ep_h ep)
{
    ucp_flow_t *flow = &ep->flow[UCP_CHANNEL_TAG];

    ep->backlog->was_searched = false;
    flow->is_refused = false;
    flow->has_news = flow->is_asking;
    ucp_ep_schedule(ep);
    ucp_wakeup_sleeper(ep->worker);
}

ucs_status_t ucp_backlog_add(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    bool is_first = ep->backlog == NULL;

    ucp_recv_desc_t *desc = calloc(1, sizeof(*desc) + sizeof(ucp_held_t));
    ucp_backlog_t *backlog = is_first && desc != NULL ? calloc(1, sizeof(*backlog)) : ep->backlog;
    if (desc == NULL || backlog == NULL) {
        free(desc);
        return ucs_no_memory("a send that waits for credit");
    }
    if (is_first) {
        ep->backlog = backlog;
        ucp_match_init(&backlog->matcher);
        ucs_list_head_init(&backlog->flushes);
        ucp_flow_set_total(ep, UCP_CHANNEL_TAG, ucp_flow_total(&ep->flow[UCP_CHANNEL_TAG]), false);
    }
    if (backlog->was_searched || ucs_list_is_empty(&backlog->matcher.unexpected.list)) {
        ucp_backlog_note_news(ep);
    }

    desc->tag = request->out.head.message.tag;
    *ucp_held(desc) =
        (ucp_held_t){request, backlog->next_sequence++, request->send, request->out.cost, false};
    ucp_match_add_unexpected(&backlog->matcher, desc);
    request->out.held = desc;
    ucp_request_hold(request);
    return UCS_OK;
}

/* The backlog's hold on the request becomes the caller's. */
static ucp_request_t *ucp_backlog_remove(ucp_backlog_t *backlog, ucp_recv_desc_t *desc)
{
    ucp_request_t *request = ucp_held(desc)->request;

    ucp_match_remove_unexpected(&backlog->matcher, desc);
    request->out.held = NULL;
    free(desc);
    return request;
}

static ucp_recv_desc_t *ucp_backlog_oldest(ucp_backlog_t *backlog)
{
    ucs_list_link_t *list = &backlog->matcher.unexpected.list;
    return ucs_list_is_empty(list) ? NULL : ucs_list_head(list, ucp_recv_desc_t, link);
}

void ucp_backlog_await(ucp_request_t *flush, ucp_step_t step)
{
    ucp_request_t *waiter = ucp_request_get_child(flush);

    if (waiter != NULL) {
        ucp_request_attach(waiter, flush->ep);
        waiter->step = step;
        waiter->id = flush->ep->backlog->next_sequence;
        waiter->bulk.lanes = 0;
        ucs_list_add_tail(&flush->ep->backlog->flushes, &waiter->link);
        ucp_ep_schedule(flush->ep);
    }
}

void ucp_backlog_cancel(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;

    ucp_held(request->out.held)->is_cancelled = true;
    if (request->out.held != ep->backlog->offered) {
        ucp_backlog_note_news(ep);
        ucp_request_drop(ucp_backlog_remove(ep->backlog, request->out.held), UCS_ERR_CANCELED);
    }
}

static void ucp_backlog_free(ucp_ep_h ep)
{
    ucp_match_cleanup(&ep->backlog->matcher);
    free(ep->backlog);
    ep->backlog = NULL;
}

/* The next flush or send that may go, with the backlog's hold; or NULL. */
static ucp_request_t *ucp_backlog_next(ucp_ep_h ep)
{
    ucp_backlog_t *backlog = ep->backlog;
    ucp_recv_desc_t *oldest = ucp_backlog_oldest(backlog);
    ucp_flow_t *flow = &ep->flow[UCP_CHANNEL_TAG];

    if (!ucs_list_is_empty(&backlog->flushes) &&
        (oldest == NULL ||
         ucs_list_head(&backlog->flushes, ucp_request_t, link)->id <= ucp_held(oldest)->sequence)) {
        return ucs_list_extract_head(&backlog->flushes, ucp_request_t, link);
    }
    if (oldest == NULL) {
        ucp_backlog_free(ep);
        ucp_flow_set_total(ep, UCP_CHANNEL_TAG, flow->reserve, true);
        return NULL;
    }
    if (ucp_held(oldest)->cost > flow->reserve) {
        if (!flow->is_refused) {
            ucp_flow_want(ep, UCP_CHANNEL_TAG, ucp_held(oldest)->cost);
        }
        return NULL;
    }

    flow->reserve -= ucp_held(oldest)->cost;
    flow->is_refused = false;
    ucp_request_t *request = ucp_backlog_remove(backlog, oldest);
    request->step = ucp_message_launch;
    return request;
}

/* What leaves the backlog goes among the replies, in order with the offers. */
unsigned ucp_backlog_attend(ucp_ep_h ep)
{
    unsigned count = 0;
    ucp_request_t *request;

    while (ep->state == UCP_EP_READY && ep->backlog->offered == NULL &&
           ucs_list_is_empty(&ep->replies) && (request = ucp_backlog_next(ep)) != NULL) {
        ucp_ep_post(ep, &ep->replies, request, request->step);
        ucp_request_drop(request, UCS_OK);
        count++;
    }
    return count;
}

void ucp_backlog_abort(ucp_ep_h ep)
{
    ucp_backlog_t *backlog = ep->backlog;
    ucp_recv_desc_t *desc;

    backlog->offered = NULL;
    while ((desc = ucp_backlog_oldest(backlog)) != NULL) {
        ucp_request_drop(ucp_backlog_remove(backlog, desc), ep->status);
    }
    while (!ucs_list_is_empty(&backlog->flushes)) {
        ucp_request_drop(ucs_list_extract_head(&backlog->flushes, ucp_request_t, link), ep->status);
    }
    ucp_backlog_free(ep);
}

/* An offer is sent as a synchronous send would be, and costs no credit. */
static void ucp_backlog_answer(ucp_ep_h ep, const ucp_flow_key_t *keys, size_t count)
{
    ucp_backlog_t *backlog = ep->backlog;
    ucp_wire_answer_t answer = {0};

    for (size_t i = 0; backlog != NULL && i < count && !answer.is_found; i++) {
        backlog->was_searched = true;
        backlog->offered = ucp_match_find_unexpected(&backlog->matcher, keys[i].tag, keys[i].mask);
        answer = (ucp_wire_answer_t){backlog->offered != NULL, keys[i].mask};
    }
    ucp_ep_reply(ep, UCP_WIRE_ANSWER, &answer, sizeof(answer));
    if (backlog != NULL && backlog->offered != NULL) {
        ucp_request_t *request = ucp_held(backlog->offered)->request;
        request->send.operation = UCP_OPERATION_SEND_SYNC;
        request->send.proto = ucp_message_choose(request);
        request->out.cost = 0;
        ucp_ep_post(ep, &ep->replies, request, ucp_message_launch);
    }
}

static void ucp_flow_on_keys(void *handle, ucs_status_t status, void *arg)
{
    ucp_recv_desc_t *desc = arg;
    ucp_ep_h ep = desc->ep;

    if (ep->backlog != NULL && ep->backlog->offered != NULL) {
        ucp_ep_fail_protocol(ep, "a question before its verdict");
    } else if (status == UCS_OK) {
        ucp_backlog_answer(ep, (ucp_flow_key_t *)desc->data, desc->length / sizeof(ucp_flow_key_t));
    }
    ucp_desc_free(ep->worker, desc);
}

void ucp_flow_on_ask(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_recv_desc_t *desc = ucp_desc_alloc_from(ep, head->word, 1);
    if (desc != NULL) {
        ucp_desc_assemble(desc, payload, ucp_flow_on_keys);
    }
}

/* Makes the request what it was before it was offered. */
static void ucp_backlog_take_back(const ucp_held_t *held)
{
    ucp_request_t *request = held->request;

    ucp_request_stop_awaiting(request);
    ucp_bulk_release(request);
    request->send = held->send;
    request->data.offset = 0;
    request->out.cost = held->cost;
    ucp_message_prepare(request, UCP_WIRE_TAG, UCP_WIRE_SINGLE_SIZE, true);
    ucp_request_drop(request, UCS_OK);
}

void ucp_flow_on_verdict(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_recv_desc_t *desc = ep->backlog != NULL ? ep->backlog->offered : NULL;
    bool is_taken = head->word;

    if (desc == NULL ||
        (!is_taken && !ucp_ep_find_awaiting(ep, ucp_held(desc)->request->id, UCP_WIRE_RTR))) {
        ucp_ep_fail_protocol(ep, "a verdict on no offer");
        return;
    }
    ep->backlog->offered = NULL;
    ucp_ep_schedule(ep);
    if (!is_taken) {
        ucp_backlog_take_back(ucp_held(desc));
    }
    if (is_taken || ucp_held(desc)->is_cancelled) {
        ucp_backlog_note_news(ep);
        ucp_request_drop(ucp_backlog_remove(ep->backlog, desc),
                         is_taken ? UCS_OK : UCS_ERR_CANCELED);
    }
}

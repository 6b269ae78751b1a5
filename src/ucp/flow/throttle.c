/* The receiver's side of the budget: granting credit, and matching against a sender's backlog. */
#include <ucp/flow/flow.h>

#include <ucp/core/send.h>
#include <ucp/rndv/rndv.h>
#include <ucp/tag/tag.h>

#include <stdlib.h>

/* A part of the budget is left for the first credits of senders that we do not know yet. */
#define UCP_FLOW_HEADROOM   16
#define UCP_FLOW_FEW_PEERS  64
#define UCP_FLOW_MIN_CREDIT 4096UL
#define UCP_FLOW_MAX_CREDIT (1UL << 30)

/* A question names this many receives at first, and eight times more while that finds nothing. */
#define UCP_THROTTLE_FIRST_KEYS 64

/* Progress calls for which an offer waits for the probe that has asked for it. */
#define UCP_THROTTLE_PATIENCE 1000

typedef struct ucp_throttle {
    ucs_list_link_t link; /* on the worker's list while it has a need or an offer; else to itself */
    ucp_ep_h ep;
    size_t needs[UCP_CHANNEL_COUNT];
    enum {
        UCP_THROTTLE_IDLE,     /* to ASKING */
        UCP_THROTTLE_ASKING,   /* to IDLE or PROMISED */
        UCP_THROTTLE_PROMISED, /* the next announcement is the offer; to OFFERED */
        UCP_THROTTLE_OFFERED   /* to IDLE */
    } state;
    bool has_news; /* since the last question, on either side */
    bool was_cut;  /* that question left receives out */
    size_t key_limit;
    ucp_tag_t mask; /* that the offer was found by */
    ucp_recv_desc_t *offer;
    unsigned patience;
} ucp_throttle_t;

static size_t ucp_flow_less(size_t amount, size_t taken)
{
    return amount - ucs_min(amount, taken);
}

uint32_t ucp_flow_first_credit(ucp_context_h context)
{
    size_t peers = ucs_max(context->params.estimated_num_eps, (size_t)UCP_FLOW_FEW_PEERS);
    size_t share = context->settings.unexpected_budget / 2 / peers;

    return ucs_min(ucs_max(share, UCP_FLOW_MIN_CREDIT), UCP_FLOW_MAX_CREDIT);
}

/*
 * What may be kept, or promised beyond the least. Any endpoint may spend the least at any time, so
 * that much is set aside for each, up to half of the budget.
 */
static size_t ucp_flow_limit(ucp_worker_h worker)
{
    size_t budget = worker->context->settings.unexpected_budget;
    size_t channels = __builtin_popcountl(worker->context->params.features &
                                          (UCP_FEATURE_TAG | UCP_FEATURE_STREAM));
    size_t aside = worker->eps_by_key.count * channels * worker->address.head->credit;

    return budget - budget / UCP_FLOW_HEADROOM - ucs_min(aside, budget / 2);
}

/*
 * The credit that one more sender may have. Idle senders sit on theirs, so only a quarter of the
 * budget is promised beyond their needs; and while nothing is kept, nobody goes without the least.
 */
static size_t ucp_flow_window(ucp_worker_h worker, size_t need)
{
    size_t limit = ucp_flow_limit(worker);
    size_t used =
        worker->flow.kept + worker->flow.promised + ucp_match_further_bytes(&worker->matcher);
    size_t room = ucp_flow_less(limit, used), least = worker->address.head->credit;
    size_t spare = worker->context->settings.unexpected_budget / 4;
    size_t ample = ucs_min(room / 2, ucp_flow_less(spare, worker->flow.promised)) / 2;

    need = ucs_max(need, least);
    bool fits = need - least <= room && (used <= limit || worker->flow.kept == 0);
    return fits ? ucs_max(need, ucs_min(ample, UCP_FLOW_MAX_CREDIT)) : 0;
}

static void ucp_flow_promise(ucp_worker_h worker, ucp_flow_t *flow, size_t allowance)
{
    worker->flow.promised -= flow->promised;
    flow->promised = ucp_flow_less(allowance, worker->address.head->credit);
    worker->flow.promised += flow->promised;
}

/* Grants what it can, and tells the sender if that is something or it has asked. */
static bool ucp_flow_grant(ucp_ep_h ep, ucp_channel_t channel, size_t need, bool is_answer)
{
    ucp_worker_h worker = ep->worker;
    ucp_flow_t *flow = &ep->flow[channel];

    ucp_flow_promise(worker, flow, 0);
    size_t window = ucp_flow_window(worker, need);
    if (channel == UCP_CHANNEL_STREAM &&
        (ep->stream.bytes == 0 || !ucs_list_is_empty(&ep->stream.receives))) {
        window = ucs_max(window, (size_t)worker->address.head->credit); /* the reader is waiting */
    }

    ucp_wire_credit_t credit = {ucp_flow_less(window, flow->allowance), channel, is_answer, false};
    ucp_flow_promise(worker, flow, flow->allowance += credit.bytes);
    credit.is_throttled = flow->allowance < need;
    if (is_answer || !credit.is_throttled || credit.bytes > 0) {
        ucp_ep_reply(ep, UCP_WIRE_CREDIT, &credit, sizeof(credit));
    }
    return !credit.is_throttled;
}

static void ucp_throttle_relist(ucp_throttle_t *throttle)
{
    ucs_list_del(&throttle->link);
    ucs_list_head_init(&throttle->link);
    if (throttle->needs[UCP_CHANNEL_TAG] || throttle->needs[UCP_CHANNEL_STREAM] ||
        throttle->offer) {
        ucs_list_add_tail(&throttle->ep->worker->flow.throttled, &throttle->link);
    }
}

void ucp_flow_on_want(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_want_t *want = &head->want;

    if (want->channel >= UCP_CHANNEL_COUNT || want->need > PTRDIFF_MAX) {
        ucp_ep_fail_protocol(ep, "a malformed call for credit");
        return;
    }
    bool is_met = ucp_flow_grant(ep, want->channel, want->need, true);
    if (ep->throttle == NULL && !is_met) {
        ep->throttle = calloc(1, sizeof(*ep->throttle));
        if (ep->throttle == NULL) {
            ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to hold a sender back");
            return;
        }
        *ep->throttle = (ucp_throttle_t){.ep = ep, .key_limit = UCP_THROTTLE_FIRST_KEYS};
        ucs_list_head_init(&ep->throttle->link);
    }
    if (ep->throttle != NULL) {
        ep->throttle->needs[want->channel] = is_met ? 0 : want->need;
        ep->throttle->has_news = true;
        ucp_throttle_relist(ep->throttle);
        ucp_ep_schedule(ep);
    }
}

static void ucp_throttle_stir(ucp_worker_h worker, bool is_news)
{
    ucp_throttle_t *throttle;

    ucs_list_for_each (throttle, &worker->flow.throttled, link) {
        throttle->has_news |= is_news;
        ucp_ep_schedule(throttle->ep);
        ucp_wakeup_sleeper(worker);
    }
}

void ucp_throttle_note_receive(ucp_worker_h worker)
{
    ucp_throttle_stir(worker, true);
}

static size_t ucp_flow_cost(const ucp_recv_desc_t *desc)
{
    bool has_data =
        !(desc->flags & UCP_DESC_RTS) || ucp_rndv_kept(desc)->buffer.scheme == UCP_RNDV_INLINE;
    return UCP_FLOW_OVERHEAD + (has_data ? desc->length : 0);
}

void ucp_flow_keep(ucp_worker_h worker, ucp_recv_desc_t *desc)
{
    desc->flags |= UCP_DESC_BUDGETED;
    worker->flow.kept += ucp_flow_cost(desc);
}

static void ucp_flow_note_room(ucp_worker_h worker)
{
    if (ucp_flow_is_throttling(worker) && ucp_flow_window(worker, 0) > 0) {
        ucp_throttle_stir(worker, false);
    }
}

void ucp_flow_release(ucp_worker_h worker, const ucp_recv_desc_t *desc)
{
    worker->flow.kept -= ucp_flow_cost(desc);
    ucp_flow_note_room(worker);
}

bool ucp_flow_admit_long(ucp_ep_h ep, size_t length)
{
    ucp_flow_t *flow = &ep->flow[UCP_CHANNEL_TAG];

    if (!ucp_flow_admit(ep, UCP_CHANNEL_TAG, length)) {
        return false;
    }
    if (flow->promised > 0) {
        ucp_flow_promise(ep->worker, flow, flow->allowance);
        ucp_flow_note_room(ep->worker);
    }
    return true;
}

static void ucp_throttle_ask(ucp_throttle_t *throttle)
{
    ucp_ep_h ep = throttle->ep;
    ucp_worker_h worker = ep->worker;
    ucp_match_entry_t *entry;
    size_t count = 0;

    throttle->has_news = false;
    if (ucs_list_is_empty(&worker->matcher.posted.list) && worker->flow.probe_count == 0) {
        return;
    }
    ucp_flow_key_t *keys = malloc((throttle->key_limit + UCP_FLOW_MAX_PROBES) * sizeof(*keys));
    ucp_request_t *request = keys != NULL ? ucp_request_get_internal(ep, NULL, NULL) : NULL;
    if (request == NULL) {
        free(keys);
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to ask a sender for its messages");
        return;
    }

    ucs_list_for_each (entry, &worker->matcher.posted.list, link) {
        if (count == throttle->key_limit) {
            break;
        }
        keys[count++] = (ucp_flow_key_t){entry->tag, entry->mask};
    }
    throttle->was_cut = count == throttle->key_limit;
    for (unsigned i = 0; i < worker->flow.probe_count && !throttle->was_cut; i++) {
        keys[count++] = worker->flow.probes[i];
    }

    throttle->state = UCP_THROTTLE_ASKING;
    request->flags |= UCP_REQUEST_OWNS_EXTRA;
    request->out.extra = keys;
    request->out.head.word = count * sizeof(*keys);
    ucp_data_init_bytes(&request->data, keys, request->out.head.word);
    ucp_message_prepare(request, UCP_WIRE_ASK, sizeof(uint64_t), true);
    ucp_ep_post(ep, &ep->replies, request, ucp_message_step);
    ucp_request_drop(request, UCS_OK);
}

void ucp_flow_on_answer(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_throttle_t *throttle = ep->throttle;

    if (throttle == NULL || throttle->state != UCP_THROTTLE_ASKING) {
        ucp_ep_fail_protocol(ep, "an answer to no question");
        return;
    }
    throttle->state = head->answer.is_found ? UCP_THROTTLE_PROMISED : UCP_THROTTLE_IDLE;
    throttle->mask = head->answer.mask;
    if (!head->answer.is_found && throttle->was_cut) {
        throttle->key_limit *= 8;
        throttle->has_news = true;
    }
    ucp_ep_schedule(ep);
}

/* The place of a key among the probes that have found nothing, or their count. */
static unsigned ucp_throttle_find_probe(ucp_worker_h worker, ucp_flow_key_t key)
{
    unsigned i = 0;

    while (i < worker->flow.probe_count &&
           (worker->flow.probes[i].mask != key.mask ||
            !ucp_tags_match(worker->flow.probes[i].tag, key.tag, key.mask))) {
        i++;
    }
    return i;
}

static void ucp_throttle_forget_probe(ucp_worker_h worker, unsigned index)
{
    ucp_flow_key_t *probe = &worker->flow.probes[index];
    memmove(probe, probe + 1, (--worker->flow.probe_count - index) * sizeof(*probe));
}

bool ucp_throttle_take_offer(ucp_ep_h ep, const ucp_wire_message_t *message, ucp_payload_t payload)
{
    ucp_throttle_t *throttle = ep->throttle;
    ucp_worker_h worker = ep->worker;

    if (throttle->state != UCP_THROTTLE_PROMISED) {
        return false;
    }
    throttle->offer = ucp_rndv_keep(ep, &message->rts, payload);
    if (throttle->offer != NULL) {
        unsigned probe =
            ucp_throttle_find_probe(worker, (ucp_flow_key_t){message->tag, throttle->mask});
        throttle->patience = probe < worker->flow.probe_count ? UCP_THROTTLE_PATIENCE : 0;
        if (throttle->patience > 0) {
            ucp_throttle_forget_probe(worker, probe);
        }
        throttle->offer->tag = message->tag;
        throttle->state = UCP_THROTTLE_OFFERED;
        ucp_throttle_relist(throttle);
        ucp_ep_schedule(ep);
    }
    return true;
}

/* The offer becomes the caller's. */
static ucp_recv_desc_t *ucp_throttle_decide(ucp_throttle_t *throttle, uint64_t is_taken)
{
    ucp_recv_desc_t *offer = throttle->offer;

    throttle->offer = NULL;
    throttle->state = UCP_THROTTLE_IDLE;
    throttle->has_news = true;
    ucp_throttle_relist(throttle);
    ucp_ep_schedule(throttle->ep);
    ucp_ep_reply(throttle->ep, UCP_WIRE_VERDICT, &is_taken, sizeof(is_taken));
    return offer;
}

ucp_recv_desc_t *ucp_throttle_probe(ucp_worker_h worker, ucp_flow_key_t key, bool take)
{
    ucp_throttle_t *throttle;

    ucs_list_for_each (throttle, &worker->flow.throttled, link) {
        ucp_recv_desc_t *offer = throttle->offer;
        if (offer != NULL && throttle->mask == key.mask &&
            ucp_tags_match(offer->tag, key.tag, key.mask) &&
            ucp_match_search_posted(&worker->matcher, offer->tag) == NULL) {
            return take ? ucp_throttle_decide(throttle, true) : offer;
        }
    }

    if (ucp_throttle_find_probe(worker, key) == worker->flow.probe_count) {
        if (worker->flow.probe_count == UCP_FLOW_MAX_PROBES) {
            ucp_throttle_forget_probe(worker, 0);
        }
        worker->flow.probes[worker->flow.probe_count++] = key;
        ucp_throttle_stir(worker, true);
    }
    return NULL;
}

static void ucp_throttle_judge(ucp_throttle_t *throttle)
{
    ucp_worker_h worker = throttle->ep->worker;
    const ucp_match_entry_t *receive =
        ucp_match_search_posted(&worker->matcher, throttle->offer->tag);

    if (receive != NULL && receive->mask == throttle->mask) {
        ucp_tag_deliver_offer(worker, ucp_throttle_decide(throttle, true));
    } else if (receive != NULL || throttle->patience == 0) {
        ucp_desc_free(worker, ucp_throttle_decide(throttle, false));
    } else {
        throttle->patience--;
        ucp_ep_schedule(throttle->ep);
    }
}

unsigned ucp_throttle_attend(ucp_ep_h ep)
{
    ucp_throttle_t *throttle = ep->throttle;

    for (ucp_channel_t channel = 0; channel < UCP_CHANNEL_COUNT; channel++) {
        if (throttle->needs[channel] > 0 &&
            ucp_flow_grant(ep, channel, throttle->needs[channel], false)) {
            throttle->needs[channel] = 0;
            ucp_throttle_relist(throttle);
        }
    }
    bool has_offer = throttle->state == UCP_THROTTLE_OFFERED;
    if (has_offer) {
        ucp_throttle_judge(throttle);
    }
    if (throttle->state == UCP_THROTTLE_IDLE && throttle->has_news &&
        throttle->needs[UCP_CHANNEL_TAG] > 0) {
        ucp_throttle_ask(throttle);
    }
    return has_offer;
}

void ucp_throttle_abort(ucp_ep_h ep)
{
    ucp_throttle_t *throttle = ep->throttle;

    if (throttle != NULL) {
        ucs_list_del(&throttle->link);
        if (throttle->offer != NULL) {
            ucp_desc_free(ep->worker, throttle->offer);
        }
        free(throttle);
        ep->throttle = NULL;
    }
    for (ucp_channel_t channel = 0; channel < UCP_CHANNEL_COUNT; channel++) {
        ep->worker->flow.promised -= ep->flow[channel].promised;
    }
    ucp_throttle_stir(ep->worker, false);
}

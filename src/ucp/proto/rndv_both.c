/*
 * Rendezvous by shared copy: both sides copy, and claim the chunks from a word in shared memory.
 *
 * The word is the receiver's. It has the number of a round, and how many chunks of that round are
 * claimed. The receiver takes chunks from the front and the sender from the back, so the receiver
 * finishes alone if the sender is busy computing. A sender that comes late finds another round, and
 * does nothing. One that has copied a chunk sends DONE, and the receiver's own DONE comes last.
 */
#include <ucp/proto/rndv.h>

#include <ucs/time/time.h>

#include <stdlib.h>

/* A chunk is large beside a system call, and small enough that the two sides finish together. */
#define UCP_BOTH_MAX_CHUNK (1024 * 1024UL)

/* Returns NULL if there is no memory for the endpoint's state. A plain get then does the work. */
static ucp_rndv_ep_t *ucp_rndv_get_ep(ucp_ep_h ep)
{
    if (ucp_rndv_ep(ep) == NULL &&
        (ep->states[UCP_SLOT_RNDV] = calloc(1, sizeof(ucp_rndv_ep_t))) != NULL) {
        ucp_adapt_init(&ucp_rndv_ep(ep)->adapt, &ep->config->model, ucs_time_now_ns);
    }
    return ucp_rndv_ep(ep);
}

/* An even number of equal chunks, so that two sides of equal speed do equal work. */
static uint32_t ucp_both_chunk_count(size_t length)
{
    return 2 * ((length - 1) / (2 * UCP_BOTH_MAX_CHUNK) + 1);
}

static size_t ucp_both_chunk_start(size_t length, uint32_t count, uint32_t index)
{
    return ucs_min(index * ucs_align_up(length / count + 1, UCS_CACHE_LINE), length);
}

/* The word only divides the work. The data is ordered by the messages that follow the copy. */
static bool ucp_both_claim(uint64_t *word, uint32_t round, uint32_t count)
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

/* Copies chunks until none is left, and returns how many. After an error it only claims them. */
static uint32_t ucp_both_copy(ucp_request_t *request, bool is_sender, uint32_t round,
                              ucs_status_t *status_p)
{
    uint64_t *word = ucp_rndv_shared_word(request->ep, !is_sender);
    size_t length = request->data.length;
    uint32_t count = ucp_both_chunk_count(length);
    uint32_t claimed = 0;

    *status_p = UCS_OK;
    for (; word != NULL && claimed < count && ucp_both_claim(word, round, count); claimed++) {
        uint32_t index = is_sender ? count - 1 - claimed : claimed;
        if (*status_p == UCS_OK) {
            request->data.offset = ucp_both_chunk_start(length, count, index);
            size_t end = ucp_both_chunk_start(length, count, index + 1);
            *status_p = is_sender ? ucp_rndv_write(request, end, &request->refs)
                                  : ucp_transfer_move(request, false, end, &request->refs);
        }
    }
    request->data.offset = 0;
    return claimed;
}

static void ucp_rndv_on_sender_copied(ucp_request_t *request, ucs_status_t status)
{
    uct_completion_update_status(&request->transfer.comp, status);
    ucp_rndv_post(request, ucp_rndv_sequel_step);
}

/* Invites the sender to help, and copies. Returns false if the invitation cannot leave at once. */
static bool ucp_rndv_copy_with_sender(ucp_ep_h ep, ucp_request_t *request)
{
    uint64_t *word = ep->config->model.can_share_copy ? ucp_rndv_shared_word(ep, true) : NULL;
    size_t rkeys_length = ucp_transfer_rkeys_length(request);
    struct {
        ucp_wire_rtr_t rtr;
        char rkeys[UCS_CACHE_LINE];
    } message = {0};

    if (word == NULL || rkeys_length > sizeof(message.rkeys) || ucp_rndv_get_ep(ep) == NULL ||
        ucp_request_await(request, UCS_BIT(UCP_WIRE_DONE)) != UCS_OK) {
        return false;
    }

    /* The message that tells the sender of the round also publishes this store. */
    uint32_t round = ++ucp_rndv_ep(ep)->round;
    __atomic_store_n(word, (uint64_t)round << 32, __ATOMIC_RELAXED);
    message.rtr = (ucp_wire_rtr_t){
        ucp_rndv(request)->peer_request,
        request->id,
        {(uintptr_t)request->data.buffer, {round}, rkeys_length, UCP_PROTO_RNDV_BOTH}};
    ucp_transfer_pack_rkeys(request, message.rkeys);

    bool is_asked = ucp_channel_try_short(ep, UCP_WIRE_RTR, &message,
                                          sizeof(message.rtr) + ucp_wire_pad(rkeys_length));
    ucs_status_t *status = &request->transfer.comp.status;
    bool was_helped = is_asked && ucp_both_copy(request, false, round, status) <
                                      ucp_both_chunk_count(request->data.length);
    if (is_asked && ucp_rndv(request)->is_timed) {
        ucp_adapt_note_share(&ucp_rndv_ep(ep)->adapt, was_helped);
    }
    if (was_helped) {
        request->on_done = ucp_rndv_on_sender_copied;
        return true;
    }

    ucp_request_stop_awaiting(request);
    ucp_request_unref(request, UCS_OK);
    if (is_asked) {
        ucp_rndv_post(request, ucp_rndv_sequel_step);
    }
    return is_asked;
}

/* Takes the protocol that has proved fastest with this peer, or that is on trial. */
static void ucp_rndv_both_on_rts(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    ucp_proto_t proto = UCP_PROTO_RNDV_BOTH;

    if (request->transfer.lanes != 0 && ucp_rndv_adapts(request) && ucp_rndv_get_ep(ep) != NULL) {
        ucp_rndv(request)->is_timed = true;
        proto = ucp_adapt_begin(&ucp_rndv_ep(ep)->adapt, request->data.length);
    }
    if (proto != UCP_PROTO_RNDV_BOTH) {
        ucp_protocol(request, proto)->on_rts(request);
    } else if (!ucp_transfer_register(request, UCT_MD_MEM_ACCESS_LOCAL_WRITE) ||
               !ucp_rndv_copy_with_sender(ep, request)) {
        ucp_protocol(request, UCP_PROTO_RNDV_GET)->on_rts(request);
    }
}

/* Copies the sender's chunks. The request goes on waiting for the receiver's DONE, or for an RTR
 * that asks for messages. */
static void ucp_rndv_both_on_rtr(ucp_request_t *request, const ucp_wire_rtr_t *rtr,
                                 const char *rkeys)
{
    ucs_status_t status;

    if (ucp_send(request)->proto == UCP_PROTO_RNDV_BOTH &&
        ucp_transfer_set_target(request, &rtr->buffer, rkeys) == request->transfer.lanes &&
        ucp_both_copy(request, true, rtr->buffer.round, &status) > 0) {
        ucp_channel_reply_done(request->ep, rtr->reply_to, status);
    }
}

const ucp_protocol_t ucp_rndv_both = {ucp_rndv_start, ucp_rndv_both_on_rts, ucp_rndv_both_on_rtr};

/* The steps that send and receive tagged, active and stream messages. */
#include "generate.h"

static ucp_tag_t roll_mask(void)
{
    return one_in(2) ? EXACT : EXACT ^ (one_in(3) ? LABELS - 1 : roll(LABELS));
}

static ucp_tag_t roll_waiting_tag(const link_t *link)
{
    return link->unexpected.items[roll(link->unexpected.count)]->tag;
}

void step_send(link_t *link)
{
    op_t *send = emit_any_send(one_in(5) ? OP_SYNC_SEND : OP_TAG_SEND, link);
    const bool is_awaited = link->posted.count > 0 && one_in(2);

    send_and_forget(link, send, is_awaited ? link->posted.items[0]->tag : link->channel | roll(8));
}

void step_receive(link_t *link)
{
    const bool is_late = link->unexpected.count > 0 && !one_in(4);
    const ucp_tag_t tag = is_late ? roll_waiting_tag(link) : link->channel | roll(8);

    post(link, tag, roll_mask());
}

void step_probe(link_t *link)
{
    if (link->unexpected.count == 0) {
        return;
    }
    const ucp_tag_t tag = roll_waiting_tag(link), mask = roll_mask();
    op_t *probe = emit_receive(one_in(2) ? OP_PROBE : OP_PROBE_REMOVE, link, tag, mask);

    probe->partner = find(link, probe, probe->kind == OP_PROBE_REMOVE);
    if (probe->kind == OP_PROBE_REMOVE) {
        push(&link->unfetched, probe);
    }
}

void step_active(link_t *link)
{
    op_t *send = emit_any_send(OP_AM_SEND, link);

    push(&link->unfetched, send);
    if (send->is_buffered) {
        wait_sometime(send);
    }
}

void step_fetch(link_t *link)
{
    if (link->unfetched.count == 0) {
        return;
    }
    op_t *held = take_any(&link->unfetched);
    const bool is_active = held->kind == OP_AM_SEND;
    op_t *receive = emit_receive(is_active ? OP_AM_RECV : OP_TAG_RECV, link, 0, 0);

    receive->partner = held;
    pair(is_active ? held : held->partner, receive);
    if (is_active) {
        receive->size = held->size;
        receive->expected = UCS_OK;
    }
}

/* UCX keeps any amount of stream data, so a send never waits for a receive. */
static op_t *send_stream(link_t *link, size_t size)
{
    link->streamed += size;
    return emit(OP_STREAM_SEND, link->from, link->to, size);
}

void step_stream_send(link_t *link)
{
    op_t *send = send_stream(link, 1 + roll_size(1 << 20));

    send->is_iov = one_in(5);
    wait_sometime(send);
}

void step_stream_receive(link_t *link)
{
    size_t size = 1 + roll_size(2 << 20);

    if (link->streamed > 0) {
        size = size < link->streamed ? size : link->streamed;
        link->streamed -= size;
        op_t *receive = emit(OP_STREAM_RECV, link->to, link->from, size);
        receive->is_iov = one_in(5);
        wait_sometime(receive);
    }
}

/* Every other rank sends to one, which takes the messages as they come: only their sum is fixed. */
void step_gather(link_t *link)
{
    const ucp_tag_t channel = new_channel();
    const size_t limit = 1 + roll_size(300000);

    for (int i = 0; i < live_count; i++) {
        if (live[i] != link->to) {
            op_t *send =
                emit_send(OP_TAG_SEND, connected(live[i], link->to), roll(limit), one_in(2));
            send->tag = channel | live[i];
            wait_sometime(send);
        }
    }
    for (int i = 1; i < live_count; i++) {
        op_t *receive = emit(OP_TAG_RECV, link->to, link->to, limit);
        receive->tag = channel;
        receive->mask = EXACT << LABEL_BITS;
        receive->is_pooled = true;
        wait_sometime(receive);
    }
    /* A sender that leaves knows nothing of these receives, so they do not outlast the step. */
    wait_all(link->to);
}

/* Sends up to `bytes` that nobody has asked for yet. A program has 20,000 such sends at most. */
static void flood(link_t *link, size_t bytes)
{
    const size_t least = 1 + flood_bytes / 20000, size = least + roll_size(250000 - least);
    const bool is_stream = one_in(5), is_fast = !one_in(4), blocks = one_in(2);
    const unsigned labels = 1 + roll(LABELS), count = bytes / size;

    for (unsigned i = 0; i < count; i++) {
        op_t *send =
            is_stream ? send_stream(link, size) : emit_send(OP_TAG_SEND, link, size, is_fast);
        send->is_constant = true;
        if (!is_stream) {
            deliver(link, send, link->channel | i * labels / count);
        }
        if (is_stream || send->is_buffered) {
            (blocks ? wait_now : wait_sometime)(send);
        }
    }
}

void step_flood(link_t *link)
{
    const size_t bytes = one_in(2) ? flood_bytes_left : roll(flood_bytes_left + 1);

    flood_bytes_left -= bytes;
    flood(link, bytes);
    if (bytes > 0 && one_in(2)) {
        notify(link);
    }
}

/* Receives all that waits: in the order of sending, or label by label in another order. */
void step_drain(link_t *link)
{
    const bool is_in_order = one_in(3);

    while (link->unexpected.count > 0) {
        const ucp_tag_t tag = roll_waiting_tag(link);
        unsigned kept = 0;
        for (unsigned i = 0; i < link->unexpected.count; i++) {
            op_t *send = link->unexpected.items[i];
            if (!is_in_order && send->tag != tag) {
                link->unexpected.items[kept++] = send;
                continue;
            }
            pair(send,
                 emit_receive(OP_TAG_RECV, link, tag, EXACT << (is_in_order ? LABEL_BITS : 0)));
            if (waitable[link->to].count > 64) {
                wait_all(link->to);
            }
        }
        link->unexpected.count = kept;
    }
}

/* The generator's bookkeeping: appends operations, and predicts which send matches which receive
 * and which requests can be waited for. */
#include "generate.h"

#include <stdlib.h>
#include <string.h>

link_t links[MAX_RANKS][MAX_RANKS];
list_t waitable[MAX_RANKS];
int live[MAX_RANKS] = {0, 1, 2, 3, 4, 5, 6, 7}, live_count;
size_t flood_bytes, flood_bytes_left;
unsigned pause_ms_left;

void push(list_t *list, op_t *op)
{
    if ((list->count & (list->count - 1)) == 0) {
        op_t **items = realloc(list->items, (2 * list->count + 1) * sizeof(op));
        REQUIRE(items != NULL, "no memory for a list");
        list->items = items;
    }
    list->items[list->count++] = op;
}

op_t *take(list_t *list, unsigned index)
{
    op_t *op = list->items[index];

    memmove(list->items + index, list->items + index + 1, (--list->count - index) * sizeof(op));
    return op;
}

op_t *take_any(list_t *list)
{
    return take(list, roll(list->count));
}

bool one_in(unsigned count)
{
    return roll(count) == 0;
}

size_t roll_size(size_t limit)
{
    const size_t power = (size_t)1 << roll(65 - __builtin_clzl(limit));
    const size_t size = one_in(3) ? power + roll(3) - 1 : roll(power);

    return size < limit ? size : limit;
}

ucp_tag_t new_channel(void)
{
    static ucp_tag_t count;

    return ++count << 32;
}

op_t *emit(op_kind_t kind, int who, int peer, size_t size)
{
    process_t *process = &program->processes[who];

    REQUIRE(process->count < MAX_OPS, "the program is too long");
    op_t *op = &process->ops[process->count++];
    *op = (op_t){.kind = kind, .rank = who, .peer = peer, .size = size};
    op->source = roll(PATTERN_SIZE / 2);
    return op;
}

void wait_now(op_t *op)
{
    emit(OP_WAIT, op->rank, op->rank, 0)->partner = op;
}

void wait_sometime(op_t *op)
{
    push(&waitable[op->rank], op);
}

void wait_all(int who)
{
    for (unsigned i = 0; i < waitable[who].count; i++) {
        wait_now(waitable[who].items[i]);
    }
    waitable[who].count = 0;
}

void follow(int who, int peer)
{
    emit(OP_FOLLOW, who, peer, 0)->value = program->processes[peer].count;
}

link_t *reverse(const link_t *link)
{
    return &links[link->to][link->from];
}

link_t *connected(int from, int to)
{
    if (links[from][to].channel == 0) {
        emit(OP_CONNECT, from, to, 0);
        emit(OP_ACCEPT, to, from, 0);
        if (program->has_listeners) { /* UCX unpacks keys only once the endpoint is connected. */
            wait_now(emit(OP_FLUSH, from, to, 0));
            wait_now(emit(OP_FLUSH, to, from, 0));
        }
        links[from][to] = (link_t){.from = from, .to = to, .channel = new_channel()};
        links[to][from] = (link_t){.from = to, .to = from, .channel = new_channel()};
    }
    return &links[from][to];
}

/*
 * UCX 1.22 sends eagerly below 256 KiB with FAST_CMPL. Otherwise its threshold depends on the CPU:
 * it is about 5 KB on shared memory, and 270 KB on tcp.
 */
static size_t buffered_limit(bool is_fast)
{
    return is_fast ? 256 * 1024 - 64 : program->bed == BED_TCP ? 65536 : 2048;
}

op_t *emit_send(op_kind_t kind, const link_t *link, size_t size, bool is_fast)
{
    op_t *send = emit(kind, link->from, link->to, size);

    send->is_fast = is_fast;
    send->is_buffered = kind != OP_SYNC_SEND && size <= buffered_limit(is_fast);
    return send;
}

op_t *emit_any_send(op_kind_t kind, const link_t *link)
{
    op_t *send = emit_send(kind, link, roll_size(one_in(8) ? PATTERN_SIZE / 2 : 300000), one_in(3));

    send->is_iov = one_in(5);
    send->is_buffered &= !send->is_iov;
    return send;
}

op_t *emit_receive(op_kind_t kind, const link_t *link, ucp_tag_t tag, ucp_tag_t mask)
{
    op_t *receive = emit(kind, link->to, link->from, 0);

    receive->tag = tag;
    receive->mask = mask;
    receive->is_iov = kind == OP_TAG_RECV && one_in(5);
    return receive;
}

static bool matches(const op_t *receive, const op_t *send)
{
    return ((receive->tag ^ send->tag) & receive->mask) == 0;
}

void pair(op_t *send, op_t *receive)
{
    receive->size = send->size + (one_in(2) ? 0 : roll(100));
    if (send->size > 0 && one_in(50)) {
        receive->size = roll(send->size);
        receive->expected = UCS_ERR_MESSAGE_TRUNCATED;
    }
    wait_sometime(receive);
    if (!send->is_buffered) {
        wait_sometime(send);
    }
}

void deliver(link_t *link, op_t *send, ucp_tag_t tag)
{
    send->tag = tag;
    for (unsigned i = 0; i < link->posted.count; i++) {
        if (matches(link->posted.items[i], send)) {
            pair(send, take(&link->posted, i));
            return;
        }
    }
    push(&link->unexpected, send);
}

void send_and_forget(link_t *link, op_t *send, ucp_tag_t tag)
{
    deliver(link, send, tag);
    if (send->is_buffered) {
        (one_in(2) ? wait_now : wait_sometime)(send);
    }
}

op_t *find(link_t *link, const op_t *receive, bool removes)
{
    for (unsigned i = 0; i < link->unexpected.count; i++) {
        if (matches(receive, link->unexpected.items[i])) {
            return removes ? take(&link->unexpected, i) : link->unexpected.items[i];
        }
    }
    return NULL;
}

void post(link_t *link, ucp_tag_t tag, ucp_tag_t mask)
{
    op_t *receive = emit_receive(OP_TAG_RECV, link, tag, mask);
    op_t *send = find(link, receive, true);

    if (send != NULL) {
        pair(send, receive);
    } else {
        push(&link->posted, receive);
    }
}

void notify(link_t *link)
{
    const ucp_tag_t tag = new_channel();

    send_and_forget(link, emit_send(OP_TAG_SEND, link, 8, false), tag);
    post(link, tag, EXACT);
    wait_now(take(&waitable[link->to], waitable[link->to].count - 1));
}

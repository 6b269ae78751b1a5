/*
 * Writes a seed's program, one step after another. A step appends operations to a few ranks.
 *
 * The program cannot deadlock, because a rank only ever waits for what earlier steps have started,
 * and calls progress meanwhile. Its results do not depend on timing, because a receive can match
 * only one sender's messages, whose order is fixed, and each peer has its own share of a window, in
 * which conflicting accesses are fenced. Steps that break these rules say why they may.
 */
#include "differential.h"

#include <stdlib.h>
#include <string.h>

/* A tag's low bits are a label, which masks may ignore. Its high bits name a channel. */
#define LABEL_BITS 6
#define LABELS     (1U << LABEL_BITS)
#define EXACT      (~(ucp_tag_t)0)

typedef struct {
    op_t **items;
    unsigned count;
} list_t;

/* One direction of a connection. */
typedef struct {
    int from, to;
    ucp_tag_t channel;   /* 0 while it is not connected */
    list_t unexpected;   /* tagged sends that no receive has matched */
    list_t posted;       /* receives that no send has matched */
    list_t unfetched;    /* active messages, and probes that hold a message */
    size_t streamed;     /* bytes that no receive has asked for */
    list_t unordered;    /* one-sided operations since the last fence or flush */
    unsigned read_until; /* the target reads our share until it has done this many operations */
} link_t;

static link_t links[MAX_RANKS][MAX_RANKS];
static list_t waitable[MAX_RANKS]; /* requests that will complete with no further step */
static int live[MAX_RANKS] = {0, 1, 2, 3, 4, 5, 6, 7},
           live_count; /* the ranks that have not left */
static size_t flood_bytes, flood_bytes_left;
static unsigned pause_ms_left;

/* Lists and operations */

static void push(list_t *list, op_t *op)
{
    if ((list->count & (list->count - 1)) == 0) {
        op_t **items = realloc(list->items, (2 * list->count + 1) * sizeof(op));
        REQUIRE(items != NULL, "no memory for a list");
        list->items = items;
    }
    list->items[list->count++] = op;
}

static op_t *take(list_t *list, unsigned index)
{
    op_t *op = list->items[index];

    memmove(list->items + index, list->items + index + 1, (--list->count - index) * sizeof(op));
    return op;
}

static op_t *take_any(list_t *list)
{
    return take(list, roll(list->count));
}

static bool one_in(unsigned count)
{
    return roll(count) == 0;
}

/* Every order of magnitude is as likely as any other, and powers of two are often near. */
static size_t roll_size(size_t limit)
{
    const size_t power = (size_t)1 << roll(65 - __builtin_clzl(limit));
    const size_t size = one_in(3) ? power + roll(3) - 1 : roll(power);

    return size < limit ? size : limit;
}

static ucp_tag_t new_channel(void)
{
    static ucp_tag_t count;

    return ++count << 32;
}

static op_t *emit(op_kind_t kind, int who, int peer, size_t size)
{
    process_t *process = &program->processes[who];

    REQUIRE(process->count < MAX_OPS, "the program is too long");
    op_t *op = &process->ops[process->count++];
    *op = (op_t){.kind = kind, .rank = who, .peer = peer, .size = size};
    op->source = roll(PATTERN_SIZE / 2);
    return op;
}

static void wait_now(op_t *op)
{
    emit(OP_WAIT, op->rank, op->rank, 0)->partner = op;
}

static void wait_sometime(op_t *op)
{
    push(&waitable[op->rank], op);
}

static void wait_all(int who)
{
    for (unsigned i = 0; i < waitable[who].count; i++) {
        wait_now(waitable[who].items[i]);
    }
    waitable[who].count = 0;
}

/* The rank waits, outside the library, until the peer has done all that it has been given. */
static void follow(int who, int peer)
{
    emit(OP_FOLLOW, who, peer, 0)->value = program->processes[peer].count;
}

static link_t *reverse(const link_t *link)
{
    return &links[link->to][link->from];
}

static link_t *connected(int from, int to)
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

/* Messages */

/*
 * UCX 1.22 sends eagerly below 256 KiB with FAST_CMPL. Otherwise its threshold depends on the CPU:
 * it is about 5 KB on shared memory, and 270 KB on tcp.
 */
static size_t buffered_limit(bool is_fast)
{
    return is_fast ? 256 * 1024 - 64 : program->bed == BED_TCP ? 65536 : 2048;
}

static op_t *emit_send(op_kind_t kind, const link_t *link, size_t size, bool is_fast)
{
    op_t *send = emit(kind, link->from, link->to, size);

    send->is_fast = is_fast;
    send->is_buffered = kind != OP_SYNC_SEND && size <= buffered_limit(is_fast);
    return send;
}

static op_t *emit_any_send(op_kind_t kind, const link_t *link)
{
    op_t *send = emit_send(kind, link, roll_size(one_in(8) ? PATTERN_SIZE / 2 : 300000), one_in(3));

    send->is_iov = one_in(5);
    send->is_buffered &= !send->is_iov;
    return send;
}

static op_t *emit_receive(op_kind_t kind, const link_t *link, ucp_tag_t tag, ucp_tag_t mask)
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

/* The receive gets its size only now, which is rarely too small. */
static void pair(op_t *send, op_t *receive)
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

/* Lets a tagged send meet the posted receives. The caller waits for it if it is buffered. */
static void deliver(link_t *link, op_t *send, ucp_tag_t tag)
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

static void send_and_forget(link_t *link, op_t *send, ucp_tag_t tag)
{
    deliver(link, send, tag);
    if (send->is_buffered) {
        (one_in(2) ? wait_now : wait_sometime)(send);
    }
}

/* Returns the oldest unexpected send that a receive or probe matches, and may remove it. */
static op_t *find(link_t *link, const op_t *receive, bool removes)
{
    for (unsigned i = 0; i < link->unexpected.count; i++) {
        if (matches(receive, link->unexpected.items[i])) {
            return removes ? take(&link->unexpected, i) : link->unexpected.items[i];
        }
    }
    return NULL;
}

static void post(link_t *link, ucp_tag_t tag, ucp_tag_t mask)
{
    op_t *receive = emit_receive(OP_TAG_RECV, link, tag, mask);
    op_t *send = find(link, receive, true);

    if (send != NULL) {
        pair(send, receive);
    } else {
        push(&link->posted, receive);
    }
}

static ucp_tag_t roll_mask(void)
{
    return one_in(2) ? EXACT : EXACT ^ (one_in(3) ? LABELS - 1 : roll(LABELS));
}

static ucp_tag_t roll_waiting_tag(const link_t *link)
{
    return link->unexpected.items[roll(link->unexpected.count)]->tag;
}

static void step_send(link_t *link)
{
    op_t *send = emit_any_send(one_in(5) ? OP_SYNC_SEND : OP_TAG_SEND, link);
    const bool is_awaited = link->posted.count > 0 && one_in(2);

    send_and_forget(link, send, is_awaited ? link->posted.items[0]->tag : link->channel | roll(8));
}

static void step_receive(link_t *link)
{
    const bool is_late = link->unexpected.count > 0 && !one_in(4);
    const ucp_tag_t tag = is_late ? roll_waiting_tag(link) : link->channel | roll(8);

    post(link, tag, roll_mask());
}

static void step_probe(link_t *link)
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

static void step_active(link_t *link)
{
    op_t *send = emit_any_send(OP_AM_SEND, link);

    push(&link->unfetched, send);
    if (send->is_buffered) {
        wait_sometime(send);
    }
}

static void step_fetch(link_t *link)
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

static void step_stream_send(link_t *link)
{
    op_t *send = send_stream(link, 1 + roll_size(1 << 20));

    send->is_iov = one_in(5);
    wait_sometime(send);
}

static void step_stream_receive(link_t *link)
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
static void step_gather(link_t *link)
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

/* A message that is received at once, whatever waits in front of it. */
static void notify(link_t *link)
{
    const ucp_tag_t tag = new_channel();

    send_and_forget(link, emit_send(OP_TAG_SEND, link, 8, false), tag);
    post(link, tag, EXACT);
    wait_now(take(&waitable[link->to], waitable[link->to].count - 1));
}

static void step_flood(link_t *link)
{
    const size_t bytes = one_in(2) ? flood_bytes_left : roll(flood_bytes_left + 1);

    flood_bytes_left -= bytes;
    flood(link, bytes);
    if (bytes > 0 && one_in(2)) {
        notify(link);
    }
}

/* Receives all that waits: in the order of sending, or label by label in another order. */
static void step_drain(link_t *link)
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

/* One-sided operations */

static size_t share_size(void)
{
    return HEAP_SIZE / program->ranks & ~(size_t)63;
}

static size_t share_offset(int who)
{
    return offsetof(window_t, heap) + who * share_size();
}

/*
 * Orders earlier accesses before later ones. UCX's fence and worker flush miss an atomic that is
 * still queued, which a put by cma would then pass.
 */
static void order(link_t *link, op_kind_t kind)
{
    for (unsigned i = 0; i < link->unordered.count; i++) {
        const op_kind_t earlier = link->unordered.items[i]->kind;
        if ((earlier == OP_ATOMIC || earlier == OP_FETCH) && kind != OP_FLUSH &&
            program->bed != BED_TCP) {
            wait_all(link->from);
        }
    }
    link->unordered.count = 0;
    op_t *op = emit(kind, link->from, kind == OP_FLUSH ? link->to : link->from, 0);
    if (kind != OP_FENCE) {
        wait_now(op);
    }
}

static void flush(link_t *link)
{
    order(link, one_in(3) ? OP_WORKER_FLUSH : OP_FLUSH);
}

static void step_order(link_t *link)
{
    if (one_in(3)) {
        flush(link);
    } else {
        order(link, OP_FENCE);
    }
}

/* Accesses our share of a window, behind a fence or flush if an earlier access conflicts. */
static op_t *emit_access(op_kind_t kind, link_t *link, size_t offset, size_t size)
{
    const unsigned window = roll(WINDOWS);

    offset += share_offset(link->from);
    if (kind != OP_GET && link->read_until > 0) {
        emit(OP_FOLLOW, link->from, link->to, 0)->value = link->read_until;
        link->read_until = 0;
    }
    for (unsigned i = 0; i < link->unordered.count; i++) {
        const op_t *earlier = link->unordered.items[i];
        if (earlier->window == window && (kind != OP_GET || earlier->kind != OP_GET) &&
            offset < earlier->offset + earlier->size && earlier->offset < offset + size) {
            step_order(link);
        }
    }
    op_t *op = emit(kind, link->from, link->to, size);
    op->window = window;
    op->offset = offset;
    push(&link->unordered, op);
    return op;
}

/* Half of them begin among the words that atomics use. */
static op_t *emit_transfer(op_kind_t kind, link_t *link)
{
    const size_t offset = roll(one_in(2) ? 32 : share_size() / 2);

    return emit_access(kind, link, offset, 1 + roll_size(share_size() - offset - 1));
}

static void step_transfer(link_t *link)
{
    wait_sometime(emit_transfer(one_in(2) ? OP_PUT : OP_GET, link));
}

static void step_atomic(link_t *link)
{
    const size_t size = one_in(2) ? 4 : 8, offset = roll(32 / size) * size;
    const ucp_atomic_op_t opcode = roll(UCP_ATOMIC_OP_LAST);
    const bool fetches = opcode == UCP_ATOMIC_OP_SWAP || opcode == UCP_ATOMIC_OP_CSWAP || one_in(2);
    op_t *op = emit_access(fetches ? OP_FETCH : OP_ATOMIC, link, offset, size);

    /* Small operands let some compare-swaps succeed. */
    op->opcode = opcode;
    op->value = one_in(2) ? roll(2) : hash(op->source, pattern, 8);
    wait_sometime(op);
}

/* Adds commute, so all peers may race for a counter. Its owner reads it before it leaves. */
static void step_count(link_t *link)
{
    for (unsigned i = roll(20); i-- > 0;) {
        const bool fetches = one_in(2);
        op_t *op = emit(fetches ? OP_FETCH : OP_ATOMIC, link->from, link->to, one_in(2) ? 4 : 8);
        op->window = roll(WINDOWS);
        op->offset = op->size == 4 ? offsetof(window_t, counter32) : offsetof(window_t, counter64);
        op->opcode = UCP_ATOMIC_OP_ADD;
        op->value = 1;
        op->is_racy = fetches;
        wait_sometime(op);
    }
}

static void read_windows(int who, size_t offset, size_t size)
{
    for (unsigned window = 0; window < WINDOWS; window++) {
        op_t *read = emit(OP_READ, who, who, size);
        read->window = window;
        read->offset = offset;
    }
}

/* A put, a fence or flush, and then a message or a flag, on which the target reads the data. */
static void step_publish(link_t *link)
{
    wait_sometime(emit_transfer(OP_PUT, link));
    step_order(link);
    if (one_in(3)) {
        notify(link);
    } else {
        op_t *flag =
            emit(program->handles_errors || one_in(2) ? OP_PUT : OP_FETCH, link->from, link->to, 8);
        op_t *poll = emit(OP_POLL, link->to, link->from, 0);
        flag->opcode = UCP_ATOMIC_OP_SWAP;
        flag->offset = offsetof(window_t, flags) + link->from * sizeof(uint64_t);
        flag->window = poll->window = roll(WINDOWS);
        flag->value = poll->value = new_channel();
        wait_sometime(flag);
    }
    read_windows(link->to, share_offset(link->from), share_size());
    link->read_until = program->processes[link->to].count;
}

/* A get, a fence, and a send of the get's buffer. */
static void step_forward(link_t *link)
{
    const ucp_tag_t tag = new_channel();
    op_t *get = emit_transfer(OP_GET, link);

    emit(OP_FENCE, link->from, link->from, 0);
    op_t *send = emit_send(OP_TAG_SEND, link, get->size, false);
    send->partner = get;
    send_and_forget(link, send, tag);
    post(link, tag, EXACT);
    wait_all(link->from);
    wait_now(get);
}

/* Ranks that are busy, close and leave */

static void step_wait(link_t *link)
{
    for (unsigned i = roll(8); i > 0 && waitable[link->from].count > 0; i--) {
        wait_now(take_any(&waitable[link->from]));
    }
}

static void step_pause(link_t *link)
{
    const unsigned ms = 1 + roll_size(2000);

    if (ms <= pause_ms_left) {
        pause_ms_left -= ms;
        emit(OP_PAUSE, link->from, link->from, 0)->value = ms;
    }
}

/* Everybody finishes what is under way, so that the link has its transport's buffers to itself. */
static void quiesce(link_t *link)
{
    notify(link);
    for (int i = 0; i < live_count; i++) {
        wait_all(live[i]);
        wait_now(emit(OP_WORKER_FLUSH, live[i], live[i], 0));
    }
    for (int i = 0; i < live_count; i++) {
        follow(link->to, live[i]);
    }
    follow(link->from, link->to);
}

/* One rank computes until the other has done something that, on UCX, needs no help from it. */
static void step_busy(link_t *link)
{
    const unsigned what = roll(program->bed == BED_TCP ? 2 : 3), count = 1 + roll(4);
    const int busy = what == 0 ? link->from : link->to, other = link->from + link->to - busy;
    const ucp_tag_t tag = new_channel();

    link->read_until = 0;
    quiesce(link);
    for (unsigned i = 0; i < count; i++) {
        if (what == 0) { /* Small sends arrive though their sender is busy. */
            op_t *send = emit_send(OP_TAG_SEND, link, roll_size(2048), one_in(2));
            deliver(link, send, tag);
            wait_sometime(send);
            post(link, tag, EXACT);
            wait_all(link->to);
        } else if (what == 1) { /* Buffered sends complete though their receiver is busy. */
            op_t *send = emit_send(OP_TAG_SEND, link, roll_size(65536 / count), true);
            deliver(link, send, link->channel);
            wait_now(send);
        } else { /* So do puts and gets, except over tcp. */
            wait_now(emit_transfer(one_in(2) ? OP_PUT : OP_GET, link));
            flush(link);
        }
    }
    emit(OP_COMPUTE, busy, other, 0)->value = program->processes[other].count;
    for (int i = 0; i < live_count; i++) {
        follow(live[i], other);
    }
}

/* Ends all that needs the connection. Buffered tagged messages do not, and may stay unreceived. */
static void settle(link_t *link)
{
    bool needs_drain = one_in(2);

    while (link->posted.count > 0) {
        op_t *receive = take(&link->posted, 0);
        emit(OP_CANCEL, link->to, link->to, 0)->partner = receive;
        receive->expected = UCS_ERR_CANCELED;
        wait_now(receive);
    }
    while (link->unfetched.count > 0) {
        step_fetch(link);
    }
    for (unsigned i = 0; i < link->unexpected.count; i++) {
        needs_drain |= !link->unexpected.items[i]->is_buffered;
    }
    if (needs_drain) {
        step_drain(link);
    }
    while (link->streamed > 0) {
        step_stream_receive(link);
        wait_all(link->to);
    }
    wait_all(link->to);
    wait_all(link->from);
    flush(link);
}

static void settle_both(link_t *link)
{
    settle(link);
    settle(reverse(link));
    follow(link->from, link->to);
    follow(link->to, link->from);
}

/* Over tcp, UCX may report an error if the peer's end has gone. */
static void close_end(link_t *link, bool may_be_last)
{
    op_t *close = emit(OP_CLOSE, link->from, link->to, 0);

    close->is_racy = may_be_last && program->bed == BED_TCP;
    wait_now(close);
    link->channel = 0;
}

/* The next step between the two connects them anew. */
static void step_close(link_t *link)
{
    settle_both(link);
    close_end(link, true);
    close_end(reverse(link), true);
    step_drain(link);
    step_drain(reverse(link));
}

/*
 * A rank sends its last messages, perhaps to peers that are busy, and exits: after closing its
 * endpoints, after destroying its worker with them open, or after a flush alone.
 */
static void leave(int who)
{
    /* UCX drops what it has not read when a connection that a listener made is not closed. */
    const unsigned way = program->has_listeners ? 0 : roll(3);
    /* Busy peers get more than their sockets take in, and may outlast a library that lingers. */
    const unsigned busy_ms = !one_in(3) ? 0 : one_in(6) ? 2500 : 200;
    link_t *open[MAX_RANKS];
    int count = 0;

    for (int peer = 0; peer < program->ranks; peer++) {
        if (links[who][peer].channel != 0) {
            settle_both(open[count++] = &links[who][peer]);
        }
    }
    read_windows(who, offsetof(window_t, counter32),
                 sizeof(window_t) - offsetof(window_t, counter32));
    for (int i = 0; i < count; i++) {
        if (busy_ms > 0) {
            emit(OP_PAUSE, open[i]->to, open[i]->to, 0)->value = busy_ms;
        }
        if (way == 0 && !one_in(4)) { /* Input that finds a socket closed resets it. */
            op_t *unwanted = emit_send(OP_TAG_SEND, reverse(open[i]), 8, false);
            unwanted->is_racy = true;
            wait_now(unwanted);
        }
        for (unsigned left = busy_ms > 0 ? roll(100) : roll_size(128); left > 0; left--) {
            op_t *send = emit_send(OP_TAG_SEND, open[i], roll_size(65536), true);
            send_and_forget(open[i], send, open[i]->channel | roll(8));
        }
    }
    wait_all(who);
    for (int i = 0; i < count; i++) {
        if (way == 0) {
            close_end(open[i], false);
        } else {
            flush(open[i]);
        }
        open[i]->channel = 0;
    }
    if (way < 2) {
        emit(OP_DESTROY, who, who, 0);
    }
    emit(OP_EXIT, who, who, 0);
    for (int i = 0; i < live_count; i++) {
        if (live[i] == who) {
            live[i] = live[--live_count];
        }
    }

    for (int i = 0; i < count; i++) {
        follow(open[i]->to, who);
        step_drain(open[i]);
        wait_all(open[i]->to);
        close_end(reverse(open[i]), true);
    }
}

static void step_leave(link_t *link)
{
    if (live_count > 2) {
        leave(link->from);
    }
}

static int roll_live_rank(int unwanted)
{
    for (;;) {
        const int who = live[roll(live_count)];
        if (who != unwanted) {
            return who;
        }
    }
}

void generate(unsigned seed, bed_t bed)
{
    static struct {
        void (*write)(link_t *link);
        unsigned weight;
    } steps[] = {{step_send, 60},
                 {step_receive, 45},
                 {step_probe, 15},
                 {step_active, 20},
                 {step_fetch, 25},
                 {step_stream_send, 15},
                 {step_stream_receive, 15},
                 {step_gather, 3},
                 {step_flood, 3},
                 {step_drain, 2},
                 {step_transfer, 40},
                 {step_atomic, 30},
                 {step_count, 8},
                 {step_order, 8},
                 {step_publish, 10},
                 {step_forward, 5},
                 {step_wait, 50},
                 {step_pause, 3},
                 {step_busy, 4},
                 {step_close, 2},
                 {step_leave, 1}};
    link_t *link = NULL;

    seed_dice(seed);
    program->bed = bed;
    program->ranks = live_count = 2 + roll(MAX_RANKS - 1);
    program->sleeps = one_in(3);
    program->handles_errors = bed == BED_TCP && one_in(2);
    program->has_listeners = program->handles_errors && one_in(2);
    flood_bytes = flood_bytes_left = one_in(5) ? 200 << 20 : roll_size(8 << 20);
    pause_ms_left = one_in(8) ? 3000 : 400;

    /* Each program lacks some kinds of step, lest one kind always hide the faults of another. */
    for (size_t i = 1; i < COUNT_OF(steps); i++) {
        const bool is_atomic = steps[i].write == step_atomic || steps[i].write == step_count;
        /* UCX has no atomics over tcp with peer error handling. */
        steps[i].weight *= !one_in(5) && !(is_atomic && program->handles_errors);
    }
    for (unsigned left = 100 + roll(700); left > 0;) {
        const unsigned which = roll(COUNT_OF(steps));
        if (roll(steps[0].weight) >= steps[which].weight) {
            continue;
        }
        if (link == NULL || link->channel == 0 || one_in(4)) {
            const int from = roll_live_rank(-1);
            link = connected(from, roll_live_rank(from));
        }
        steps[which].write(link);
        left--;
    }
    while (live_count > 0) {
        leave(roll_live_rank(-1));
    }
}

/* The steps that put, get and use atomics, with the fences and flushes that order them. */
#include "generate.h"

static size_t slice_size(void)
{
    return HEAP_SIZE / program->ranks & ~(size_t)63;
}

static size_t slice_offset(int who)
{
    return offsetof(window_t, heap) + who * slice_size();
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

void flush(link_t *link)
{
    order(link, one_in(3) ? OP_WORKER_FLUSH : OP_FLUSH);
}

void step_order(link_t *link)
{
    if (one_in(3)) {
        flush(link);
    } else {
        order(link, OP_FENCE);
    }
}

/* Accesses our slice of a window, behind a fence or flush if an earlier access conflicts. */
static op_t *emit_access(op_kind_t kind, link_t *link, size_t offset, size_t size)
{
    const unsigned window = roll(WINDOWS);

    offset += slice_offset(link->from);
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

op_t *emit_transfer(op_kind_t kind, link_t *link)
{
    const size_t offset = roll(one_in(2) ? 32 : slice_size() / 2);

    return emit_access(kind, link, offset, 1 + roll_size(slice_size() - offset - 1));
}

void step_transfer(link_t *link)
{
    wait_sometime(emit_transfer(one_in(2) ? OP_PUT : OP_GET, link));
}

void step_atomic(link_t *link)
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
void step_count(link_t *link)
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

void read_windows(int who, size_t offset, size_t size)
{
    for (unsigned window = 0; window < WINDOWS; window++) {
        op_t *read = emit(OP_READ, who, who, size);
        read->window = window;
        read->offset = offset;
    }
}

/* A put, a fence or flush, and then a message or a flag, on which the target reads the data. */
void step_publish(link_t *link)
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
    read_windows(link->to, slice_offset(link->from), slice_size());
    link->read_until = program->processes[link->to].count;
}

/* A get, a fence, and a send of the get's buffer. */
void step_forward(link_t *link)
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

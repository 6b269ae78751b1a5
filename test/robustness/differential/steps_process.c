/* The steps in which a rank waits, pauses, computes, closes an endpoint or exits. */
#include "generate.h"

void step_wait(link_t *link)
{
    for (unsigned i = roll(8); i > 0 && waitable[link->from].count > 0; i--) {
        wait_now(take_any(&waitable[link->from]));
    }
}

void step_pause(link_t *link)
{
    const unsigned ms = 1 + roll_size(2000);

    if (ms <= pause_ms_left) {
        pause_ms_left -= ms;
        emit(OP_PAUSE, link->from, link->from, 0)->value = ms;
    }
}

/* Everybody finishes what is under ending, so that the link has its transport's buffers to itself.
 */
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
void step_busy(link_t *link)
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
void step_close(link_t *link)
{
    settle_both(link);
    close_end(link, true);
    close_end(reverse(link), true);
    step_drain(link);
    step_drain(reverse(link));
}

void leave(int who)
{
    /* UCX drops what it has not read when a connection that a listener made is not closed. */
    const unsigned ending = program->has_listeners ? 0 : roll(3);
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
        if (ending == 0 && !one_in(4)) { /* Input that finds a socket closed resets it. */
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
        if (ending == 0) {
            close_end(open[i], false);
        } else {
            flush(open[i]);
        }
        open[i]->channel = 0;
    }
    if (ending < 2) {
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

void step_leave(link_t *link)
{
    if (live_count > 2) {
        leave(link->from);
    }
}

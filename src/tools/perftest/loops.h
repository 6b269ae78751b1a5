/*
 * The measured loops, written once. A driver defines the six functions declared first, and gets
 * its own perf_round(), in which the operation is a constant and so has straight code of its own.
 */
#pragma once

#include <tools/perftest/run.h>

/* Starts an operation on the slot at `offset`, once the window has room for it. */
UCS_INLINE void perf_issue(perf_run_t *run, perf_op_t op, size_t offset);

/* Prepares to receive the next message at `offset`. Its arrival increments run->received. */
UCS_INLINE void perf_expect(perf_run_t *run, perf_op_t op, size_t offset);

/* One step of waiting for something. */
UCS_INLINE void perf_poll(perf_run_t *run);

/* Whether an operation that was issued has yet to end. */
UCS_INLINE bool perf_is_busy(const perf_run_t *run);

/* Returns when all operations that were issued have ended. */
UCS_INLINE void perf_drain(perf_run_t *run, perf_op_t op);

/* How far a flood of messages may run ahead of the receiver's receipts; 0 for any distance. */
UCS_INLINE unsigned perf_credit_window(const perf_run_t *run);

UCS_INLINE void perf_await_messages(perf_run_t *run, uint64_t count)
{
    while (run->received < count) {
        perf_poll(run);
    }
}

UCS_INLINE void perf_ping(perf_run_t *run, perf_op_t op, uint64_t index)
{
    size_t offset = index * run->stride;

    if (op == PERF_PUT) {
        uint8_t marker = perf_payload_marker(index);

        perf_area_write(&run->out, run->out.base + offset + run->out.span - 1, &marker, 1);
    }
    perf_issue(run, op, offset);
}

/* One step of waiting for the peer to write to our memory. */
UCS_INLINE void perf_poll_as_target(perf_run_t *run)
{
    if (ucs_unlikely(run->params.passive) && !perf_is_busy(run)) {
        perf_run_polled(run, 0);
    } else {
        perf_poll(run);
    }
}

/* With -V the data is checked at once, since whoever sees the signal must see the data. */
UCS_INLINE void perf_await_signal(perf_run_t *run, uint64_t index)
{
    size_t offset = run->stride != 0 ? index * sizeof(uint64_t) : 0;

    run->idle_polls = 0;
    while (
        __atomic_load_n((const uint64_t *)perf_area_read(&run->signals, offset, sizeof(uint64_t)),
                        __ATOMIC_ACQUIRE) <= (run->stride != 0 ? 0 : index)) {
        perf_poll_as_target(run);
    }
    if (run->params.verify) {
        perf_payload_check_slot(run, index);
    }
}

/* A put is detected by polling its last byte, and an atomic add by polling its word's low byte. */
UCS_INLINE void perf_await_ping(perf_run_t *run, perf_op_t op, uint64_t index)
{
    size_t offset = index * run->stride;

    if (perf_op_is_message(op)) {
        perf_expect(run, op, offset);
        return perf_await_messages(run, index + 1);
    }
    if (op == PERF_PUT_SIGNAL) {
        return perf_await_signal(run, index);
    }

    size_t byte = offset + (op == PERF_PUT ? run->in.span - 1 : 0);
    uint8_t additions = run->stride != 0 ? 1 : index + 1;
    uint8_t awaited = op == PERF_PUT ? perf_payload_marker(index) : additions;

    run->idle_polls = 0;
    while (__atomic_load_n((const uint8_t *)perf_area_read(&run->in, byte, 1), __ATOMIC_RELAXED) !=
           awaited) {
        perf_poll_as_target(run);
    }
}

UCS_INLINE void perf_ping_pong(perf_run_t *run, perf_op_t op, uint64_t count)
{
    bool answers = run->role == PERF_SERVER;

    for (uint64_t i = 0; i < count; i++) {
        if (answers) {
            perf_await_ping(run, op, i);
            perf_ping(run, op, i);
        } else {
            perf_ping(run, op, i);
            perf_await_ping(run, op, i);
            perf_meter_tick(&run->meter);
        }
    }
    perf_drain(run, op);
}

/*
 * The receiver of a flood answers each batch of messages with a receipt. The last receipt stops the
 * clock, so that messages still on their way are not counted as sent.
 */
UCS_INLINE uint64_t perf_messages_per_receipt(const perf_run_t *run, uint64_t count)
{
    if (run->role == PERF_LOOPBACK) {
        return 1; /* each message is its own receipt */
    }
    return perf_credit_window(run) != 0 ? (perf_credit_window(run) + 1) / 2 : count;
}

UCS_INLINE void perf_flood(perf_run_t *run, perf_op_t op, uint64_t count)
{
    bool is_message = perf_op_is_message(op);
    uint64_t credits = is_message ? perf_credit_window(run) : 0;
    uint64_t batch = perf_messages_per_receipt(run, count);

    for (uint64_t i = 0; i < count; i++) {
        while (credits != 0 && i >= run->received * batch + credits) {
            perf_poll(run);
        }
        perf_issue(run, op, i * run->stride);
        if (is_message && run->role == PERF_LOOPBACK) {
            perf_expect(run, op, i * run->stride);
        }
        perf_meter_tick(&run->meter);
    }

    if (is_message) {
        if (run->role != PERF_LOOPBACK) {
            perf_expect(run, op, 0);
        }
        while (run->received * batch < count) {
            perf_poll(run);
        }
    }
    perf_drain(run, op);
}

UCS_INLINE void perf_absorb_flood(perf_run_t *run, perf_op_t op, uint64_t count)
{
    uint64_t batch = perf_messages_per_receipt(run, count);

    for (uint64_t i = 0; i < count;) {
        for (uint64_t end = ucs_min(i + batch, count); i < end; i++) {
            perf_expect(run, op, i * run->stride);
        }
        perf_await_messages(run, i);
        perf_issue(run, op, 0);
    }
    perf_drain(run, op);
}

/* The target of one-sided operations has little to do here: the next barrier makes progress. */
UCS_INLINE void perf_loop(perf_run_t *run, perf_op_t op, uint64_t count)
{
    bool can_ping = perf_op_is_message(op) || perf_op_is_put(op) || op == PERF_ADD;

    if (can_ping && run->params.test->pattern == PERF_PING_PONG) {
        perf_ping_pong(run, op, count);
    } else if (run->role != PERF_SERVER) {
        perf_flood(run, op, count);
    } else if (perf_op_is_message(op)) {
        perf_absorb_flood(run, op, count);
    } else if (op == PERF_PUT_SIGNAL && run->params.verify) {
        for (uint64_t i = 0; i < count; i++) {
            perf_await_signal(run, i);
        }
    }
}

static inline void perf_round(perf_run_t *run, uint64_t count)
{
    switch (run->params.test->op) {
    case PERF_TAG:
        return perf_loop(run, PERF_TAG, count);
    case PERF_TAG_SYNC:
        return perf_loop(run, PERF_TAG_SYNC, count);
    case PERF_STREAM:
        return perf_loop(run, PERF_STREAM, count);
    case PERF_AM:
        return perf_loop(run, PERF_AM, count);
    case PERF_PUT:
        return perf_loop(run, PERF_PUT, count);
    case PERF_PUT_SIGNAL:
        return perf_loop(run, PERF_PUT_SIGNAL, count);
    case PERF_GET:
        return perf_loop(run, PERF_GET, count);
    case PERF_ADD:
        return perf_loop(run, PERF_ADD, count);
    case PERF_FADD:
        return perf_loop(run, PERF_FADD, count);
    case PERF_SWAP:
        return perf_loop(run, PERF_SWAP, count);
    case PERF_CSWAP:
        return perf_loop(run, PERF_CSWAP, count);
    }
}

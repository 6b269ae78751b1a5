/* What the slots hold before a round, and must hold after it. Main thread only. */
#include <tools/perftest/run.h>

#include <stdlib.h>
#include <string.h>

/* Differs with the operation and the direction, so that a stale or reflected message shows. */
static uint64_t perf_payload_seed(uint64_t number, bool from_server)
{
    return (2 * number + from_server + 1) * 0x9e3779b97f4a7c15ul;
}

/* Writes up to 7 bytes more than `size`, as zeros; slots have room for that. */
static void perf_payload_fill(char *slot, size_t size, uint64_t seed, uint64_t index)
{
    for (size_t at = 0; at < size; at += sizeof(seed)) {
        seed = seed * 6364136223846793005ul + 1;
        memcpy(slot + at, &seed, sizeof(seed));
    }
    memset(slot + size, 0, -size % sizeof(seed));
    if (size > 0) {
        slot[size - 1] = perf_payload_marker(index);
    }
}

/* Every other word is 0, which is what compare-and-swap looks for, so both outcomes occur. */
static uint64_t perf_word_before(const perf_run_t *run, uint64_t number)
{
    bool is_polled = run->params.test->pattern == PERF_PING_PONG;

    return is_polled || number % 2 == 0 ? 0 : perf_payload_seed(number, false);
}

static uint64_t perf_word_after(perf_op_t op, uint64_t before)
{
    if (op == PERF_ADD || op == PERF_FADD) {
        return before + PERF_OPERAND;
    }
    return op == PERF_SWAP || before == 0 ? PERF_OPERAND : before;
}

void perf_payload_prepare(const perf_run_t *run, uint64_t first, uint64_t count)
{
    bool is_atomic = perf_op_is_atomic(run->params.test->op);
    size_t size = run->params.size;
    uint64_t operand = PERF_OPERAND;

    memset(run->in, 0, run->is_sink ? ucs_max(count * run->stride, size) : 0);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t word = perf_word_before(run, first + i);

        if (run->is_sink && is_atomic) {
            memcpy(run->in + i * run->stride, &word, size);
        }
        /* UCP takes the new value of a compare-and-swap from where its result will go. */
        if (run->is_source && is_atomic) {
            memcpy(run->out + i * run->stride, &operand, size);
        } else if (run->is_source) {
            perf_payload_fill(run->out + i * run->stride, size,
                              perf_payload_seed(first + i, run->role == PERF_SERVER), i);
        }
    }
}

static void perf_payload_compare(const char *what, uint64_t number, const void *actual,
                                 const void *expected, size_t length)
{
    const uint8_t *is = actual;
    const uint8_t *should_be = expected;
    size_t at = 0;

    if (memcmp(actual, expected, length) == 0) {
        return;
    }
    while (at + 1 < length && is[at] == should_be[at]) {
        at++;
    }
    perf_fail("wrong data: byte %zu of %s %lu is 0x%02x instead of 0x%02x", at, what, number,
              is[at], should_be[at]);
}

void perf_payload_check(const perf_run_t *run, uint64_t first, uint64_t count)
{
    perf_op_t op = run->params.test->op;
    size_t size = run->params.size;
    char *expected = perf_allocated(calloc(1, run->stride));

    for (uint64_t i = 0; i < count; i++) {
        uint64_t before = perf_word_before(run, first + i);
        uint64_t after = perf_word_after(op, before);

        if (run->is_source && perf_op_is_atomic(op) && op != PERF_ADD) {
            perf_payload_compare("result", first + i, run->out + i * run->stride, &before, size);
        }
        if (!run->is_sink) {
            continue;
        }
        if (perf_op_is_atomic(op)) {
            memcpy(expected, &after, size);
        } else {
            perf_payload_fill(expected, size,
                              perf_payload_seed(first + i, run->role == PERF_CLIENT), i);
        }
        perf_payload_compare("payload", first + i, run->in + i * run->stride, expected,
                             run->stride);
    }
    free(expected);
}

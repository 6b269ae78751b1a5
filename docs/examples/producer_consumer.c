/*
 * Put with signal, which Laneway adds to UCP: a queue in the consumer's memory, with no receives
 * and no flush for each item. Each put raises a count at the consumer once its data is there, and
 * the consumer signals back as it frees slots.
 */
#include "example.h"

#include <ucp/api/ucpx.h>

#include <stddef.h>

#define SLOTS     8
#define ITEMS     100
#define TIMEOUT_S 60.0

typedef struct {
    uint64_t count; /* at the consumer, of items made; at the producer, of items used */
    uint64_t slots[SLOTS];
} queue_t;

/* Puts `length` bytes into the other's slot, and then adds 1 to its count. */
static void put_and_count(node_t *node, const window_t *window, uint64_t slot, const void *data,
                          size_t length)
{
    ucpx_signal_t signal = {.remote_addr = window->remote + offsetof(queue_t, count),
                            .rkey = window->rkey,
                            .op = UCPX_SIGNAL_ADD,
                            .value = 1,
                            .flags = UCPX_SIGNAL_FLAG_STRONG}; /* covers the earlier puts too */
    uint64_t address = window->remote + offsetof(queue_t, slots) + slot * sizeof(uint64_t);
    ucp_request_param_t param = {0};

    check(wait_for(node, ucpx_put_signal_nbx(node->ep, data, length, address, window->rkey, &signal,
                                             &param)),
          "put with signal");
}

static void await_count(node_t *node, const queue_t *queue, uint64_t count)
{
    check(ucpx_signal_wait(node->worker, &queue->count, UCPX_CMP_GE, count, TIMEOUT_S), "wait");
}

static void producer(node_t *node)
{
    window_t window = window_open(node, sizeof(queue_t));

    for (uint64_t i = 0; i < ITEMS; i++) {
        uint64_t square = (i + 1) * (i + 1);

        if (i >= SLOTS) {
            await_count(node, window.local, i + 1 - SLOTS);
        }
        put_and_count(node, &window, i % SLOTS, &square, sizeof(square));
    }
    window_close(node, &window);
}

static void consumer(node_t *node)
{
    window_t window = window_open(node, sizeof(queue_t));
    const queue_t *queue = window.local;
    uint64_t sum = 0;

    for (uint64_t i = 0; i < ITEMS; i++) {
        await_count(node, queue, i + 1);
        sum += queue->slots[i % SLOTS];
        put_and_count(node, &window, 0, NULL, 0); /* the signal alone */
    }
    printf("the first %d squares add up to %d\n", ITEMS, (int)sum);
    window_close(node, &window);
}

int main(void)
{
    return run_pair(UCP_FEATURE_RMA | UCP_FEATURE_AMO64, producer, consumer);
}

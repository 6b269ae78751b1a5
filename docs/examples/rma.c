/* Remote memory access: one process puts, adds and gets, and the other posts nothing. */
#include "example.h"

#include <stddef.h>

typedef struct {
    char text[32];
    uint64_t counter;
} board_t;

static void initiator(node_t *node)
{
    window_t window = window_open(node, sizeof(board_t));
    uint64_t five = 5, before;
    ucp_request_param_t plain = {0};
    ucp_request_param_t fetching = {.op_attr_mask =
                                        UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                    .datatype = ucp_dt_make_contig(sizeof(uint64_t)),
                                    .reply_buffer = &before};
    board_t copy;

    /* When a put completes its buffer is free. When a flush does, the data is at the target. */
    check(wait_for(node, ucp_put_nbx(node->ep, "hello", 6, window.remote, window.rkey, &plain)),
          "put");
    check(wait_for(node, ucp_atomic_op_nbx(node->ep, UCP_ATOMIC_OP_ADD, &five, 1,
                                           window.remote + offsetof(board_t, counter), window.rkey,
                                           &fetching)),
          "add");
    check(wait_for(node, ucp_ep_flush_nbx(node->ep, &plain)), "flush");

    check(wait_for(node,
                   ucp_get_nbx(node->ep, &copy, sizeof(copy), window.remote, window.rkey, &plain)),
          "get");
    printf("the target holds '%s', and its counter went from %d to %d\n", copy.text, (int)before,
           (int)copy.counter);
    window_close(node, &window);
}

/* Over tcp the target's progress does the work; window_close() drives it while it waits. */
static void target(node_t *node)
{
    window_t window = window_open(node, sizeof(board_t));

    window_close(node, &window);
}

int main(void)
{
    return run_pair(UCP_FEATURE_RMA | UCP_FEATURE_AMO64, initiator, target);
}

/* Tagged messages: a receive takes the first message whose tag matches, whatever came before it. */
#include "example.h"

enum {
    GREETING = 1,
    FAREWELL = 2
};

static void receive_text(node_t *node, ucp_tag_t tag)
{
    ucp_request_param_t param = {0};
    ucp_tag_t mask = UINT64_MAX; /* the bits that must match */
    char text[64];

    check(wait_for(node, ucp_tag_recv_nbx(node->worker, text, sizeof(text), tag, mask, &param)),
          "receive");
    printf("tag %d: %s\n", (int)tag, text);
}

static void sender(node_t *node)
{
    ucp_request_param_t param = {0};

    /* A send may not complete until it is received, so start both before waiting for either. */
    void *first = ucp_tag_send_nbx(node->ep, "goodbye", sizeof("goodbye"), FAREWELL, &param);
    void *second = ucp_tag_send_nbx(node->ep, "hello", sizeof("hello"), GREETING, &param);

    check(wait_for(node, first), "send");
    check(wait_for(node, second), "send");
}

static void receiver(node_t *node)
{
    receive_text(node, GREETING);
    receive_text(node, FAREWELL);
}

int main(void)
{
    return run_pair(UCP_FEATURE_TAG, sender, receiver);
}

/*
 * Active messages: a handler runs for each message. The data of a large message stays with the
 * sender until the handler provides a buffer for it.
 */
#include "example.h"

#define HANDLER_ID 7

typedef struct {
    ucp_worker_h worker;
    char buffer[1 << 20];
    int count;
} inbox_t;

static void on_data(void *request, ucs_status_t status, size_t length, void *arg)
{
    inbox_t *inbox = arg;

    check(status, "receive");
    printf("%zu bytes, the last of them '%c'\n", length, inbox->buffer[length - 1]);
    inbox->count++;
    if (request != NULL) {
        ucp_request_free(request);
    }
}

static ucs_status_t on_message(void *arg, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *info)
{
    inbox_t *inbox = arg;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                 UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                 .cb.recv_am = on_data,
                                 .user_data = inbox};

    printf("%.*s: ", (int)header_length, (const char *)header);
    check(length > 0 && length <= sizeof(inbox->buffer) ? UCS_OK : UCS_ERR_OUT_OF_RANGE, "length");
    if (info->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        /* `data` only describes the message, which is still with the sender. */
        void *request = ucp_am_recv_data_nbx(inbox->worker, data, inbox->buffer, length, &param);
        check(UCS_PTR_IS_ERR(request) ? UCS_PTR_STATUS(request) : UCS_OK, "ucp_am_recv_data_nbx");
        return UCS_INPROGRESS;
    }
    memcpy(inbox->buffer, data, length);
    on_data(NULL, UCS_OK, length, inbox);
    return UCS_OK;
}

static void receiver(node_t *node)
{
    static inbox_t inbox;
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                      .id = HANDLER_ID,
                                      .cb = on_message,
                                      .arg = &inbox};

    inbox.worker = node->worker;
    check(ucp_worker_set_am_recv_handler(node->worker, &handler), "set the handler");
    barrier(node);
    while (inbox.count < 2) {
        ucp_worker_progress(node->worker);
    }
}

static void send_message(node_t *node, const char *header, char letter, size_t length)
{
    static char data[1 << 20];
    ucp_request_param_t param = {0};

    memset(data, letter, length);
    check(wait_for(node, ucp_am_send_nbx(node->ep, HANDLER_ID, header, strlen(header), data, length,
                                         &param)),
          "send");
}

static void sender(node_t *node)
{
    barrier(node); /* a message that finds no handler is dropped */
    send_message(node, "small", 's', 16);
    send_message(node, "large", 'l', 1 << 20);
}

int main(void)
{
    return run_pair(UCP_FEATURE_AM, sender, receiver);
}

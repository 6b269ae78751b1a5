/* The public calls on a request that depend on what kind of operation it is. */
#include <ucp/proto/message.h>
#include <ucp/stream/stream.h>
#include <ucp/tag/tag.h>

void ucp_request_cancel(ucp_worker_h worker, void *handle)
{
    ucp_request_t *request = ucp_request_of(handle);

    ucp_worker_lock(worker);
    if ((request->flags & UCP_REQUEST_CANCELABLE) && request->status == UCS_INPROGRESS) {
        if (request->kind == UCP_REQUEST_TAG_RECV) {
            ucp_tag_cancel(request, UCS_ERR_CANCELED);
        } else if (request->kind == UCP_REQUEST_DATA_RECV) {
            ucp_stream_cancel(request);
        } else {
            ucp_message_cancel(request);
        }
    }
    ucp_worker_unlock(worker);
}

ucs_status_t ucp_request_query(void *handle, ucp_request_attr_t *attr)
{
    static const char *const kinds[] = {[UCP_REQUEST_INTERNAL] = "internal",
                                        [UCP_REQUEST_SEND] = "send",
                                        [UCP_REQUEST_FLUSH] = "flush",
                                        [UCP_REQUEST_TAG_RECV] = "tag receive",
                                        [UCP_REQUEST_DATA_RECV] = "receive"};
    ucs_status_t status = ucp_request_check_status(handle);
    ucs_memory_type_t type = ucp_request_of(handle)->data.memory_type;

    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
        if (!(attr->field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE)) {
            return UCS_ERR_INVALID_PARAM;
        }
        snprintf(attr->debug_string, attr->debug_string_size, "%s request %p, %s memory: %s",
                 kinds[ucp_request_of(handle)->kind], handle, ucs_memory_type_names[type],
                 ucs_status_string(status));
    }
    UCP_SET_ATTR(attr, UCP_REQUEST_ATTR_FIELD_STATUS, status, status);
    UCP_SET_ATTR(attr, UCP_REQUEST_ATTR_FIELD_MEM_TYPE, mem_type, type);
    return UCS_OK;
}

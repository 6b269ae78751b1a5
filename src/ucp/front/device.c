/* The calls that prepare operations for GPU kernels, which are not supported. */
#include <ucp/api/device/ucp_host.h>

ucs_status_t ucp_device_local_mem_list_create(const ucp_device_mem_list_params_t *params,
                                              ucp_device_local_mem_list_h *list_p)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t ucp_device_remote_mem_list_create(const ucp_device_mem_list_params_t *params,
                                               ucp_device_remote_mem_list_h *list_p)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t ucp_device_counter_init(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                     void *counter)
{
    return UCS_ERR_UNSUPPORTED;
}

/* No program can have a list or a counter to pass to these three. */

uint32_t ucp_device_get_mem_list_length(const void *list)
{
    return 0;
}

void ucp_device_mem_list_release(void *list)
{
}

uint64_t ucp_device_counter_read(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                 void *counter)
{
    return 0;
}

/* The host's calls for GPU kernels. Counters work, but there are no lists to put by. */
#include <ucp/api/device/ucp_host.h>
#include <ucp/core/worker.h>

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

/* No program can have a list to pass to these two. */

uint32_t ucp_device_get_mem_list_length(const void *list)
{
    return 0;
}

void ucp_device_mem_list_release(void *list)
{
}

static ucs_status_t ucp_device_counter_copy(ucp_worker_h worker,
                                            const ucp_device_counter_params_t *params,
                                            void *counter, uint64_t *value, bool is_out)
{
    static const ucp_device_counter_params_t none;
    ucs_sys_device_t device;

    params = params ?: &none;
    ucs_memory_type_t type = ucp_memory_detect(
        worker->context, counter, sizeof(*value),
        UCP_PARAM(params, UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE, mem_type,
                  UCS_MEMORY_TYPE_UNKNOWN),
        UCP_PARAM(params, UCP_DEVICE_COUNTER_PARAMS_FIELD_MEMH, memh, NULL), &device);
    return ucp_memory_copy_now(worker->context, type, counter, value, sizeof(*value), is_out);
}

ucs_status_t ucp_device_counter_init(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                     void *counter)
{
    uint64_t value = 0;
    return ucp_device_counter_copy(worker, params, counter, &value, false);
}

/* A failure is logged, and reads as 0. */
uint64_t ucp_device_counter_read(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                 void *counter)
{
    uint64_t value = 0;
    return ucp_device_counter_copy(worker, params, counter, &value, true) == UCS_OK ? value : 0;
}

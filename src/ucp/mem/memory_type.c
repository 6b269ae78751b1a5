#include <ucp/mem/region.h>

#include <ucs/debug/log.h>

#include <string.h>

/* A hint of device memory is not trusted: programs give it for their host buffers too. */
ucs_memory_type_t ucp_memory_detect(ucp_context_h context, const void *buffer, size_t length,
                                    ucs_memory_type_t hint, const ucp_mem_t *given,
                                    ucs_sys_device_t *device_p)
{
    if (hint == UCS_MEMORY_TYPE_HOST || length == 0 || context->memory_types == 0) {
        return UCS_MEMORY_TYPE_HOST;
    }
    if (given != NULL && ucp_range_contains(given->address, given->length, (uintptr_t)buffer, 1)) {
        *device_p = given->device;
        return given->memory_type;
    }
    return uct_ext_is_heap_or_stack(buffer)
               ? UCS_MEMORY_TYPE_HOST
               : uct_ext_accel_detect(context->memory_types, buffer, device_p);
}

ucs_status_t ucp_memory_check(ucp_context_h context, ucs_memory_type_t type)
{
    if (type == UCS_MEMORY_TYPE_HOST ||
        ((unsigned)type < UCS_MEMORY_TYPE_LAST && (context->copied_types & UCS_BIT(type)))) {
        return UCS_OK;
    }
    if (uct_ext_accel(type) == NULL || !(context->memory_types & UCS_BIT(type))) {
        ucs_error("this buffer is of memory type %d, which this context does not support", type);
    } else {
        ucs_error("this buffer is %s memory, but UCX_TLS leaves out %s: add '%s' to it",
                  ucs_memory_type_names[type], uct_ext_accel(type)->copy_name,
                  uct_ext_accel(type)->name);
    }
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t ucp_memory_copy_now(ucp_context_h context, ucs_memory_type_t type, void *buffer,
                                 void *host, size_t length, bool is_out)
{
    if (type != UCS_MEMORY_TYPE_HOST) {
        return ucp_memory_check(context, type)
                   ?: uct_ext_accel(type)->copy_now(buffer, host, length, is_out);
    }
    ucs_copy_small(is_out ? host : buffer, is_out ? buffer : host, length);
    return UCS_OK;
}

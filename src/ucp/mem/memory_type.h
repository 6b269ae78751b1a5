/* Which type of memory a user's buffer is in, and the few copies that wait for a GPU. */
#pragma once

#include <ucp/context/context.h>

/*
 * Finds the type by the user's hint, else by the user's handle, and else by asking the drivers. The
 * handle may be NULL. For host memory, *device_p is not set.
 */
ucs_memory_type_t ucp_memory_detect(ucp_context_h context, const void *buffer, size_t length,
                                    ucs_memory_type_t hint, const struct ucp_mem *given,
                                    ucs_sys_device_t *device_p);

/* Whether a user's hint is valid. */
static inline bool ucp_memory_is_known(ucp_context_h context, ucs_memory_type_t hint)
{
    return hint == UCS_MEMORY_TYPE_HOST || hint == UCS_MEMORY_TYPE_UNKNOWN ||
           ((unsigned)hint < UCS_MEMORY_TYPE_LAST && (context->memory_types & UCS_BIT(hint)));
}

/* Logs and refuses a type that the context does not know, or that UCX_TLS gives no way to copy. */
ucs_status_t ucp_memory_check(ucp_context_h context, ucs_memory_type_t type);

static inline ucs_memory_type_t ucp_param_memory_type(const ucp_request_param_t *param)
{
    return param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE ? param->memory_type
                                                               : UCS_MEMORY_TYPE_UNKNOWN;
}

static inline ucp_mem_h ucp_param_memh(const ucp_request_param_t *param)
{
    return param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH ? param->memh : NULL;
}

/* ucp_memory_detect() for a buffer of a call. In a context with only host memory it makes no call.
 */
UCS_INLINE ucs_memory_type_t ucp_memory_type_of(ucp_context_h context, const void *buffer,
                                                size_t length, const ucp_request_param_t *param)
{
    ucs_sys_device_t device;
    return ucs_likely(context->memory_types == 0)
               ? UCS_MEMORY_TYPE_HOST
               : ucp_memory_detect(context, buffer, length, ucp_param_memory_type(param),
                                   ucp_param_memh(param), &device);
}

/* Copies a buffer of this type out to host memory, or in from there, and waits. Logs a failure. */
ucs_status_t ucp_memory_copy_now(ucp_context_h context, ucs_memory_type_t type, void *buffer,
                                 void *host, size_t length, bool is_out);

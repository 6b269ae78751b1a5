/* The library's version, and the life of a context. */
#include <ucp/core/request.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <stdlib.h>

void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release)
{
    *major = UCP_API_MAJOR;
    *minor = UCP_API_MINOR;
    *release = 0;
}

const char *ucp_get_version_string(void)
{
    return "1.22.0";
}

ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr)
{
    UCP_SET_ATTR(attr, UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, max_thread_level,
                 UCS_THREAD_MODE_MULTI);
    return UCS_OK;
}

static ucs_status_t ucp_context_create(const ucp_params_t *params, const ucp_config_t *config,
                                       ucp_context_h *context_p)
{
    ucp_context_h context = calloc(1, sizeof(*context));
    if (context == NULL) {
        return ucs_no_memory("a context");
    }

    context->params = (ucp_params_t){
        .features = UCP_PARAM(params, UCP_PARAM_FIELD_FEATURES, features, 0),
        .request_size = UCP_PARAM(params, UCP_PARAM_FIELD_REQUEST_SIZE, request_size, 0),
        .request_init = UCP_PARAM(params, UCP_PARAM_FIELD_REQUEST_INIT, request_init, NULL),
        .request_cleanup =
            UCP_PARAM(params, UCP_PARAM_FIELD_REQUEST_CLEANUP, request_cleanup, NULL),
        .mt_workers_shared =
            UCP_PARAM(params, UCP_PARAM_FIELD_MT_WORKERS_SHARED, mt_workers_shared, 0),
        .estimated_num_ppn =
            UCP_PARAM(params, UCP_PARAM_FIELD_ESTIMATED_NUM_PPN, estimated_num_ppn, 1)};
    ucp_name_entity(context->name, UCP_PARAM(params, UCP_PARAM_FIELD_NAME, name, NULL), context);
    context->id = ucs_sys_random64();
    pthread_spin_init(&context->regions_lock, PTHREAD_PROCESS_PRIVATE);

    ucs_status_t status =
        ucs_settings_clone(&ucp_settings_table, &config->settings, &context->settings);
    if (status == UCS_OK) {
        status = ucp_resources_open(context, config);
    }
    if (status != UCS_OK) {
        ucp_cleanup(context);
        return status;
    }
    ucp_domain_choose(context, params);
    *context_p = context;
    return UCS_OK;
}

ucs_status_t ucp_init_version(unsigned api_major, unsigned api_minor, const ucp_params_t *params,
                              const ucp_config_t *config, ucp_context_h *context_p)
{
    if (api_major != UCP_API_MAJOR || api_minor > UCP_API_MINOR) {
        ucs_warn("this program was built for UCX %u.%u, and Laneway has the interface of %s",
                 api_major, api_minor, ucp_get_version_string());
    }
    if (config != NULL) {
        return ucp_context_create(params, config, context_p);
    }

    ucp_config_t *defaults;
    ucs_status_t status = ucp_config_read(NULL, NULL, &defaults);
    if (status == UCS_OK) {
        status = ucp_context_create(params, defaults, context_p);
        ucp_config_release(defaults);
    }
    return status;
}

void ucp_cleanup(ucp_context_h context)
{
    ucp_mem_cleanup(context);
    ucp_resources_close(context);
    ucs_settings_release(&ucp_settings_table, &context->settings);
    pthread_spin_destroy(&context->regions_lock);
    free(context);
}

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr)
{
    UCP_SET_ATTR(attr, UCP_ATTR_FIELD_REQUEST_SIZE, request_size, sizeof(ucp_request_t));
    UCP_SET_ATTR(attr, UCP_ATTR_FIELD_THREAD_MODE, thread_mode,
                 context->params.mt_workers_shared ? UCS_THREAD_MODE_MULTI
                                                   : UCS_THREAD_MODE_SINGLE);
    UCP_SET_ATTR(attr, UCP_ATTR_FIELD_MEMORY_TYPES, memory_types,
                 UCS_BIT(UCS_MEMORY_TYPE_HOST) | ucp_resources_present_types(context));
    if (attr->field_mask & UCP_ATTR_FIELD_NAME) {
        ucp_name_entity(attr->name, context->name, context);
    }
    UCP_SET_ATTR(attr, UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE, device_counter_size, sizeof(uint64_t));
    return UCS_OK;
}

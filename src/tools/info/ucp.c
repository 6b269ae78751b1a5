/* ucx_info -p, -w, -e and -m: makes UCP objects, and has them describe themselves. */
#include <tools/info/info.h>

#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

#include <ucs/time/time.h>

#define INFO_CONNECT_SEC 10

/* The peer of an endpoint lives in this process too. */
typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
} info_side_t;

static ucp_context_h info_create_context(const info_ucp_request_t *request, unsigned device_types)
{
    static const char *const device_lists[UCT_DEVICE_TYPE_LAST] = {
        [UCT_DEVICE_TYPE_NET] = "NET_DEVICES",
        [UCT_DEVICE_TYPE_SHM] = "SHM_DEVICES",
        [UCT_DEVICE_TYPE_SELF] = "SELF_DEVICES",
    };
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS |
                      UCP_PARAM_FIELD_ESTIMATED_NUM_PPN | UCP_PARAM_FIELD_NAME,
        .features = request->features,
        .estimated_num_eps = request->endpoint_count,
        .estimated_num_ppn = request->processes_per_host,
        .name = "ucx_info",
    };
    ucp_context_h context;
    ucp_config_t *config;

    info_check(ucp_config_read(NULL, NULL, &config), "read the settings");
    for (int type = 0; type < UCT_DEVICE_TYPE_LAST; type++) {
        if (device_lists[type] != NULL && !(device_types & UCS_BIT(type))) {
            info_check(ucp_config_modify(config, device_lists[type], ""), "leave devices out");
        }
    }
    info_check(ucp_init(&params, config, &context), "create a context");
    ucp_config_release(config);
    return context;
}

static void info_create_worker(info_side_t *side)
{
    const ucp_worker_params_t params = {0};

    info_check(ucp_worker_create(side->context, &params, &side->worker), "create a worker");
}

static void info_destroy(const info_side_t *side)
{
    if (side->worker != NULL) {
        ucp_worker_destroy(side->worker);
    }
    ucp_cleanup(side->context);
}

static ucs_status_t info_wait(ucs_status_ptr_t request, ucp_worker_h ours, ucp_worker_h theirs)
{
    ucs_time_t deadline_ns = ucs_time_now_ns() + INFO_CONNECT_SEC * UCS_NSEC_PER_SEC;
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        if (ucs_time_now_ns() > deadline_ns) {
            return UCS_ERR_TIMED_OUT;
        }
        ucp_worker_progress(ours);
        ucp_worker_progress(theirs);
    }
    ucp_request_free(request);
    return status;
}

static void info_print_endpoint(const info_ucp_request_t *request, ucp_worker_h ours,
                                ucp_worker_h theirs)
{
    const ucp_request_param_t plain = {0};
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .err_mode =
            request->handle_errors ? UCP_ERR_HANDLING_MODE_PEER : UCP_ERR_HANDLING_MODE_NONE,
    };
    ucp_address_t *address;
    size_t length;
    ucp_ep_h ep;

    info_check(ucp_worker_get_address(theirs, &address, &length), "get a worker's address");
    params.address = address;
    info_check(ucp_ep_create(ours, &params, &ep), "create an endpoint");
    ucp_worker_release_address(theirs, address);

    info_check(info_wait(ucp_ep_flush_nbx(ep, &plain), ours, theirs), "connect the endpoint");
    ucp_ep_print_info(ep, stdout);
    info_check(info_wait(ucp_ep_close_nbx(ep, &plain), ours, theirs), "close the endpoint");
}

void info_print_ucp(const info_ucp_request_t *request, unsigned device_types)
{
    info_side_t side = {.context = info_create_context(request, device_types)};

    if (request->memory != NULL) {
        ucp_mem_print_info(request->memory, side.context, stdout);
    }
    if (request->context) {
        ucp_context_print_info(side.context, stdout);
    }
    if (request->worker || request->endpoint) {
        info_create_worker(&side);
    }
    if (request->worker) {
        ucp_worker_print_info(side.worker, stdout);
    }

    if (request->endpoint && request->peer == INFO_PEER_SELF) {
        info_print_endpoint(request, side.worker, side.worker);
    } else if (request->endpoint) {
        /* A peer that offers only network devices gets the lanes of one on another host. */
        unsigned offered = request->peer == INFO_PEER_INTER ? UCS_BIT(UCT_DEVICE_TYPE_NET) : ~0u;
        info_side_t peer = {.context = info_create_context(request, device_types & offered)};

        info_create_worker(&peer);
        info_print_endpoint(request, side.worker, peer.worker);
        info_destroy(&peer);
    }
    info_destroy(&side);
}

#include "worker.h"

#include <sched.h>

ucp_context_h open_context(uint64_t features, bool shared_by_threads)
{
    ucp_params_t params = {.field_mask =
                               UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = features,
                           .mt_workers_shared = shared_by_threads};
    ucp_context_h context;

    require(ucp_init_version(1, 13, &params, NULL, &context), "ucp_init");
    return context;
}

ucp_worker_h open_worker(ucp_context_h context)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_worker_h worker;

    require(ucp_worker_create(context, &params, &worker), "ucp_worker_create");
    return worker;
}

ucp_ep_h connect_to_address(ucp_worker_h worker, const void *address)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    ucp_ep_h ep;

    require(ucp_ep_create(worker, &params, &ep), "ucp_ep_create");
    return ep;
}

ucp_ep_h connect_to_worker(ucp_worker_h worker, ucp_worker_h peer)
{
    ucp_address_t *address;
    size_t length;

    require(ucp_worker_get_address(peer, &address, &length), "ucp_worker_get_address");
    ucp_ep_h ep = connect_to_address(worker, address);
    ucp_worker_release_address(peer, address);
    return ep;
}

void finish_with_peer(ucp_worker_h worker, ucp_worker_h peer, ucs_status_ptr_t request)
{
    while (is_pending(request)) {
        if (ucp_worker_progress(worker) + ucp_worker_progress(peer) == 0) {
            sched_yield();
        }
    }
    finish(worker, request);
}

void *map_memory(ucp_context_h context, void **address, size_t length, size_t *key_length)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .address = *address,
                                   .length = length,
                                   .flags = *address == NULL ? UCP_MEM_MAP_ALLOCATE : 0};
    ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memory;
    void *key;

    require(ucp_mem_map(context, &params, &memory), "ucp_mem_map");
    require(ucp_mem_query(memory, &attributes), "ucp_mem_query");
    require(ucp_rkey_pack(context, memory, &key, key_length), "ucp_rkey_pack");
    if (*address == NULL) {
        *address = attributes.address;
    }
    return key;
}

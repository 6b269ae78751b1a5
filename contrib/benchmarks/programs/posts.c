/*
 * 8-byte posts on UCT's rc_mlx5, from an interface to itself, to be counted under callgrind.
 *
 *     posts COUNT [am_short|put_short]...
 *
 * There is a dump for each name, which holds COUNT such posts.
 */
#include "counted.h"
#include "worker.h"

#include <uct/api/uct.h>

#include <sched.h>
#include <stdio.h>
#include <string.h>

static const char device[] = "mlx5_0", port[] = "mlx5_0:1", transport[] = "rc_mlx5";

static uct_component_h component;
static uct_md_h md;
static uct_worker_h worker;
static uct_iface_h iface;
static uct_ep_h ep;
static uct_rkey_bundle_t key;
static volatile uint64_t target;

static ucs_status_t store_message(void *argument, void *data, size_t length, unsigned flags)
{
    uint64_t word;

    memcpy(&word, data, sizeof(word));
    target = word;
    return UCS_OK;
}

static void open_md(void)
{
    uct_component_attr_t attributes = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
    uct_component_h *components;
    uct_md_config_t *config;
    unsigned count;

    require(uct_query_components(&components, &count), "uct_query_components");
    do {
        if (count == 0) {
            errx(EXIT_UNAVAILABLE, "this library has no ib component");
        }
        component = components[--count];
        require(uct_component_query(component, &attributes), "uct_component_query");
    } while (strcmp(attributes.name, "ib") != 0);
    require(uct_md_config_read(component, NULL, NULL, &config), "uct_md_config_read");
    require(uct_md_open(component, device, config, &md), "uct_md_open");
}

static void open_iface(void)
{
    uct_iface_params_t params = {.field_mask =
                                     UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
                                 .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
                                 .mode.device = {transport, port}};
    ucs_async_context_t *async;
    uct_iface_config_t *config;

    require(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async), "async context");
    require(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker), "uct_worker_create");
    require(uct_md_iface_config_read(md, transport, NULL, NULL, &config), "interface settings");
    require(uct_iface_open(md, worker, &params, config, &iface), "uct_iface_open");
    require(uct_iface_set_am_handler(iface, 0, store_message, NULL, 0), "setting a handler");
    uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
}

/* Stock UCX connects RC to an endpoint, and Laneway to an interface. */
static void connect_to_self(void)
{
    uint64_t device_address[64], address[64];
    uct_ep_params_t params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE,
                              .iface = iface,
                              .dev_addr = (void *)device_address,
                              .iface_addr = (void *)address};
    uct_iface_attr_t attributes;

    require(uct_iface_query(iface, &attributes), "uct_iface_query");
    require(uct_iface_get_device_address(iface, (void *)device_address), "the device's address");
    if (attributes.cap.flags & UCT_IFACE_FLAG_CONNECT_TO_IFACE) {
        params.field_mask |= UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR;
        require(uct_iface_get_address(iface, (void *)address), "the interface's address");
        require(uct_ep_create(&params, &ep), "uct_ep_create");
    } else {
        require(uct_ep_create(&params, &ep), "uct_ep_create");
        require(uct_ep_get_address(ep, (void *)address), "the endpoint's address");
        require(uct_ep_connect_to_ep(ep, params.dev_addr, (void *)address), "connecting");
    }
}

static void register_target(void)
{
    uint64_t packed[64];
    uct_mem_h memory;

    require(uct_md_mem_reg(md, (void *)&target, sizeof(target), UCT_MD_MEM_ACCESS_RMA, &memory),
            "uct_md_mem_reg");
    require(uct_md_mkey_pack(md, memory, packed), "uct_md_mkey_pack");
    require(uct_rkey_unpack(component, packed, &key), "uct_rkey_unpack");
}

/* Valgrind runs one thread at a time, and the model's needs its turn. */
static void progress(void)
{
    uct_worker_progress(worker);
    sched_yield();
}

/* One at a time, so that no counted post finds the queue full. */
static void post(bool put, bool counted)
{
    uint64_t word = target + 1;
    ucs_status_t status;

    do {
        progress();
        toggle_count(counted);
        status = put ? uct_ep_put_short(ep, &word, sizeof(word), (uintptr_t)&target, key.rkey)
                     : uct_ep_am_short(ep, 0, word, NULL, 0);
        toggle_count(counted);
    } while (status == UCS_ERR_NO_RESOURCE && !counted);
    require(status, "a post failed");
    while (target != word) {
        progress();
    }
}

int main(int argc, char **argv)
{
    size_t count = parse_number(argc > 1 ? argv[1] : "", 1);

    open_md();
    open_iface();
    connect_to_self();
    register_target();
    post(false, false);
    post(true, false);
    prove_libraries();

    CALLGRIND_START_INSTRUMENTATION;
    for (int i = 2; i < argc; i++) {
        for (size_t done = 0; done < count; done++) {
            post(strcmp(argv[i], "put_short") == 0, true);
        }
        CALLGRIND_DUMP_STATS_AT(argv[i]);
    }
    puts("result");
    return 0;
}

/* ucx_info -p, -w, -e and -m: makes UCP objects, and has them describe themselves. */
#include <tools/info/info.h>

#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

#include <ucs/sys/sys.h>
#include <ucs/time/time.h>

#include <ctype.h>
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#define INFO_CONNECT_SEC 10

/* The peer of an endpoint lives in this process too. */
typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
} info_side_t;

static size_t info_count(char letter, const char *text)
{
    size_t count;
    char *end;

    errno = 0;
    count = strtoul(text, &end, 10);
    if (!isdigit(text[0]) || *end != '\0' || errno != 0) {
        info_fail("-%c '%s': expected a number", letter, text);
    }
    return count;
}

static uint64_t info_features(void)
{
    static const info_choice_t features[] = {
        {"t", UCP_FEATURE_TAG},
        {"m", UCP_FEATURE_AM},
        {"s", UCP_FEATURE_STREAM},
        {"r", UCP_FEATURE_RMA},
        {"a", UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64},
        {"x", UCP_FEATURE_EXPORTED_MEMH},
        {"d", UCP_FEATURE_DEVICE},
        {"w", UCP_FEATURE_WAKEUP},
        {"e", 0},
        {0},
    };
    const char *letters = info_option("features") ?: info_option("explain") != NULL ? "tmr" : "";
    uint64_t set = 0;

    for (const char *letter = letters; *letter != '\0'; letter++) {
        set |= info_choose('u', (char[]){*letter, '\0'}, features);
    }
    if ((set & ~UCP_FEATURE_WAKEUP) == 0) {
        info_fail("-m, -p, -w and -e need -u with a kind of communication, such as -u t; see -h");
    }
    return set;
}

static ucp_context_h info_create_context(unsigned device_types)
{
    static const char *const device_lists[UCT_DEVICE_TYPE_LAST] = {
        [UCT_DEVICE_TYPE_NET] = "NET_DEVICES",
        [UCT_DEVICE_TYPE_SHM] = "SHM_DEVICES",
        [UCT_DEVICE_TYPE_SELF] = "SELF_DEVICES",
    };
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS |
                      UCP_PARAM_FIELD_ESTIMATED_NUM_PPN | UCP_PARAM_FIELD_NAME,
        .features = info_features(),
        .estimated_num_eps = info_count('n', info_option("endpoints") ?: "1"),
        .estimated_num_ppn = info_count('N', info_option("processes") ?: "1"),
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

static info_side_t info_create_side(unsigned device_types)
{
    info_side_t side = {.context = info_create_context(device_types)};
    const ucp_worker_params_t params = {0};

    info_check(ucp_worker_create(side.context, &params, &side.worker), "create a worker");
    return side;
}

static void info_destroy_side(const info_side_t *side)
{
    ucp_worker_destroy(side->worker);
    ucp_cleanup(side->context);
}

/* Returns UCS_MEMORY_TYPE_UNKNOWN if no type has the name. */
static ucs_memory_type_t info_memory_type(const char *name)
{
    ucs_memory_type_t type = 0;

    while (type < UCS_MEMORY_TYPE_UNKNOWN && strcasecmp(name, ucs_memory_type_names[type]) != 0) {
        type++;
    }
    return type;
}

void info_print_memory(void)
{
    const char *text = info_option("memory");
    char number[UCS_SIZE_TEXT_MAX];
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    const char *rest;
    ucp_context_h context;
    ucs_memory_type_t type;
    size_t size;

    /* ucp_mem_print_info() has no way to say that it was given nonsense. */
    snprintf(number, sizeof(number), "%.*s", (int)strcspn(text, ","), text);
    rest = text + strlen(number);
    type = *rest == '\0' ? UCS_MEMORY_TYPE_HOST : info_memory_type(rest + 1);
    if (ucs_size_from_text(number, &size) != UCS_OK || size >= UCS_SIZE_AUTO ||
        type == UCS_MEMORY_TYPE_UNKNOWN) {
        info_fail("-m '%s': expected a size and perhaps a type of memory, such as 1m or 1m,cuda",
                  text);
    }
    context = info_create_context(info_device_types());
    info_check(ucp_context_query(context, &attr), "query the context");
    if (!(attr.memory_types & UCS_BIT(type))) {
        info_fail("-m '%s': UCP has no %s memory here; see --doctor", text,
                  ucs_memory_type_names[type]);
    }
    ucp_mem_print_info(text, context, stdout);
    ucp_cleanup(context);
}

void info_print_context(void)
{
    ucp_context_h context = info_create_context(info_device_types());

    ucp_context_print_info(context, stdout);
    ucp_cleanup(context);
}

void info_print_worker(void)
{
    info_side_t side = info_create_side(info_device_types());

    ucp_worker_print_info(side.worker, stdout);
    info_destroy_side(&side);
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

static void info_ignore_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    /* A failure to connect shows in the flush, and the accepted end is bound to lose its peer. */
}

static ucp_ep_h info_create_endpoint(ucp_worker_h worker, ucp_ep_params_t params)
{
    bool handles_errors = strchr(info_option("features") ?: "", 'e') != NULL;
    ucp_ep_h ep;

    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = handles_errors ? UCP_ERR_HANDLING_MODE_PEER : UCP_ERR_HANDLING_MODE_NONE;
    params.err_handler.cb = info_ignore_error;
    info_check(ucp_ep_create(worker, &params, &ep), "create an endpoint");
    return ep;
}

static void info_accept(ucp_conn_request_h request, void *arg)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                              .conn_request = request};

    info_create_endpoint(arg, params); /* destroyed with its worker */
}

static ucp_listener_h info_listen(ucp_worker_h worker, const char *ip)
{
    const struct addrinfo hints = {
        .ai_family = info_option("ipv6") != NULL ? AF_INET6 : AF_UNSPEC,
        .ai_flags = AI_NUMERICHOST,
    };
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .conn_handler = {info_accept, worker},
    };
    struct addrinfo *address;
    ucp_listener_h listener;

    if (getaddrinfo(ip, NULL, &hints, &address) != 0) {
        info_fail("-A '%s': expected an IP%s address of this host", ip,
                  hints.ai_family == AF_INET6 ? "v6" : "");
    }
    params.sockaddr = (ucs_sock_addr_t){address->ai_addr, address->ai_addrlen};
    info_check(ucp_listener_create(worker, &params, &listener), "listen at the address of -A");
    freeaddrinfo(address);
    return listener;
}

static void (*info_show)(ucp_ep_h ep, FILE *stream);

static void info_print_connection(ucp_worker_h ours, ucp_worker_h theirs, ucp_ep_params_t params)
{
    const ucp_request_param_t plain = {0};
    ucp_ep_h ep = info_create_endpoint(ours, params);

    info_check(info_wait(ucp_ep_flush_nbx(ep, &plain), ours, theirs), "connect the endpoint");
    info_show(ep, stdout);
    info_check(info_wait(ucp_ep_close_nbx(ep, &plain), ours, theirs), "close the endpoint");
}

static void info_connect_by_listener(ucp_worker_h ours, ucp_worker_h theirs, const char *ip)
{
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_h listener = info_listen(theirs, ip);
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = {(struct sockaddr *)&attr.sockaddr, sizeof(attr.sockaddr)},
    };

    info_check(ucp_listener_query(listener, &attr), "query the listener");
    info_print_connection(ours, theirs, params);
    ucp_listener_destroy(listener);
}

static void info_connect_by_address(ucp_worker_h ours, ucp_worker_h theirs)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_address_t *address;
    size_t length;

    info_check(ucp_worker_get_address(theirs, &address, &length), "get a worker's address");
    params.address = address;
    info_print_connection(ours, theirs, params);
    ucp_worker_release_address(theirs, address);
}

void info_show_endpoint(void (*show)(ucp_ep_h ep, FILE *stream))
{
    /*
     * The device types that both workers get. With only network devices, the endpoint has the lanes
     * that it would have to another host, and maps no GPU memory of its peer's.
     */
    static const info_choice_t places[] = {
        {"self", 0}, {"intra", ~0u}, {"inter", UCS_BIT(UCT_DEVICE_TYPE_NET)}, {0}};
    unsigned offered = info_choose('P', info_option("peer"), places);
    unsigned device_types = info_device_types() & (offered ?: ~0u);
    info_side_t side = info_create_side(device_types);
    info_side_t peer = offered != 0 ? info_create_side(device_types) : side;

    info_show = show;
    if (info_option("address") != NULL) {
        info_connect_by_listener(side.worker, peer.worker, info_option("address"));
    } else {
        info_connect_by_address(side.worker, peer.worker);
    }
    if (offered != 0) {
        info_destroy_side(&peer);
    }
    info_destroy_side(&side);
}

void info_print_endpoint(void)
{
    info_show_endpoint(ucp_ep_print_info);
}

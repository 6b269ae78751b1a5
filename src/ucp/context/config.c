/* ucp's own settings, and the changes that a program makes to those of the layers below. */
#include <ucp/context/context.h>

#include <ucs/debug/log.h>

#include <stdlib.h>
#include <string.h>

#define UCP_MAX_SETTINGS_TABLES 64

/* A ucp_config_modify() for a transport, kept until the transport's settings are read. */
typedef struct {
    ucs_list_link_t link;
    char *value;
    char name[];
} ucp_config_change_t;

#define UCP_SETTING(type, field) UCS_SETTING_##type, offsetof(ucp_settings_t, field)

/* The last three are UCX's schemes for device memory, which here mean auto. */
static const char *const ucp_schemes[] = {"auto",     "get_zcopy", "put_zcopy", "am", "both",
                                          "get_ppln", "put_ppln",  "rkey_ptr",  NULL};

ucp_proto_t ucp_settings_rndv_scheme(const ucp_settings_t *settings)
{
    static const ucp_proto_t protos[ucs_array_size(ucp_schemes)] = {
        UCP_PROTO_NONE, UCP_PROTO_RNDV_GET, UCP_PROTO_RNDV_PUT, UCP_PROTO_RNDV_MESSAGE,
        UCP_PROTO_RNDV_BOTH};
    return protos[settings->rndv_scheme];
}

static const char *const ucp_atomic_modes[] = {"cpu", "device", "guess", NULL};

static const ucs_setting_t ucp_settings[] = {
    {"TLS", "all",
     "Transports to use: self, shm, cma, tcp, rc_mlx5, rc_verbs, or the groups sm (shm and cma),\n"
     "rc and ib. mm, posix and sysv name the shm transport alone, as does \\shm. ^ in front turns\n"
     "the list into one of transports to leave out.",
     UCP_SETTING(ALLOW_LIST, transports), NULL},
    {"NET_DEVICES", "all", "Network devices to use, such as mlx5_0:1 or eth0.",
     UCP_SETTING(ALLOW_LIST, devices[UCT_DEVICE_TYPE_NET]), NULL},
    {"SHM_DEVICES", "all", "Devices to use within a host.",
     UCP_SETTING(ALLOW_LIST, devices[UCT_DEVICE_TYPE_SHM]), NULL},
    {"ACC_DEVICES", "all", "Accelerator devices to use.",
     UCP_SETTING(ALLOW_LIST, devices[UCT_DEVICE_TYPE_ACC]), NULL},
    {"SELF_DEVICES", "all", "Loopback devices to use.",
     UCP_SETTING(ALLOW_LIST, devices[UCT_DEVICE_TYPE_SELF]), NULL},
    {"RNDV_THRESH", "auto", "Size from which a message waits for its receiver (rendezvous).",
     UCP_SETTING(SCOPED_SIZE, rndv_threshold), NULL},
    {"RNDV_SEND_NBR_THRESH", "256K",
     "Size below which a send that asks for fast completion, such as MPI_Send, never waits for\n"
     "its receiver, unless RNDV_THRESH is set. Some programs deadlock without that.",
     UCP_SETTING(SIZE, fast_rndv_floor), NULL},
    {"RNDV_SCHEME", "auto",
     "How a rendezvous moves its data where there is a choice: the receiver reads (get_zcopy),\n"
     "the sender writes (put_zcopy), as messages (am), or each side copies a part (both).",
     UCP_SETTING(ENUM, rndv_scheme), ucp_schemes},
    {"ZCOPY_THRESH", "auto", "Size from which a put or get goes straight from buffer to buffer.",
     UCP_SETTING(SIZE, zcopy_threshold), NULL},
    {"BCOPY_THRESH", "auto", "Size from which the short protocols are not used.",
     UCP_SETTING(SIZE, copy_threshold), NULL},
    {"BCOPY_BW", "auto", "Bandwidth of a copy in memory, as protocol selection assumes it.",
     UCP_SETTING(BANDWIDTH, copy_bandwidth), NULL},
    {"SHARED_COPY_SPEEDUP", "1.9",
     "How many times as fast as one side both sides are assumed to copy a message.",
     UCP_SETTING(DOUBLE, share_speedup), NULL},
    {"RNDV_OVERHEAD", "50ns", "Assumed CPU time for each side to keep track of a rendezvous.",
     UCP_SETTING(TIME, rndv_overhead), NULL},
    {"PROTOS", "all",
     "Protocols to use, as shell patterns such as egr/* for the names that ucx_info --explain\n"
     "shows. ^ in front turns the list into one of protocols to leave out.",
     UCP_SETTING(ALLOW_LIST, protocols), NULL},
    {"PROTO_ADAPT", "y",
     "Time the large messages from each peer on this host, and take the scheme that proves\n"
     "fastest. With n the estimates alone decide, and runs are repeatable.",
     UCP_SETTING(BOOL, adapts), NULL},
    {"PROTO_INFO", "n",
     "Print the protocol for each size: for every operation (y), for those that are used (used),\n"
     "or for used ones whose title matches a pattern, such as *tag*multi*. auto means y if\n"
     "UCX_LOG_LEVEL is debug or higher.",
     UCP_SETTING(STRING, print_protocols), NULL},
    {"MAX_RNDV_RAILS", "2", "How many devices one large message is striped over, up to 4.",
     UCP_SETTING(UINT, max_rndv_rails), NULL},
    {"MAX_RMA_RAILS", "1", "How many devices one large put or get is striped over, up to 4.",
     UCP_SETTING(UINT, max_rma_rails), NULL},
    {"ATOMIC_MODE", "guess",
     "Who does the atomics on memory that this process maps: this host's CPUs (cpu) or one of its\n"
     "NICs (device). guess takes a NIC if one is in use, the job may span hosts, and the\n"
     "context asks only for 64-bit atomics. 32-bit ones are always done by the CPUs.",
     UCP_SETTING(ENUM, atomic_mode), ucp_atomic_modes},
    {"KEEPALIVE_INTERVAL", "4s",
     "Silence after which a connection is probed; inf for never. A dead RDMA peer or a silent\n"
     "link is noticed within about four times as long.",
     UCP_SETTING(TIME, keepalive_interval), NULL},
    {"UNEXPECTED_BUDGET", "64M",
     "Memory for tagged messages and stream data that no receive has matched, beyond which a\n"
     "worker slows senders to the pace at which its program takes them. A worker that is waiting\n"
     "for something else keeps more.",
     UCP_SETTING(SIZE, unexpected_budget), NULL},
    {"UNEXPECTED_LIMIT", "auto",
     "Memory for such messages beyond which a worker stops senders until it has received some.\n"
     "auto is half of what the process may use, by the host's memory, its cgroup and its ulimits.",
     UCP_SETTING(SIZE, unexpected_limit), NULL},
    {0}};

const ucs_settings_table_t ucp_settings_table = {
    .title = "UCP context", .prefix = "", .size = sizeof(ucp_settings_t), .fields = ucp_settings};

ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p)
{
    size_t prefix_size = env_prefix != NULL ? strlen(env_prefix) + 1 : 0;
    ucp_config_t *config = malloc(sizeof(*config) + prefix_size);
    if (config == NULL) {
        return ucs_no_memory("a configuration");
    }

    config->env_prefix = env_prefix != NULL ? memcpy(config + 1, env_prefix, prefix_size) : NULL;
    ucs_list_head_init(&config->changes);
    ucs_status_t status = ucs_settings_read(&ucp_settings_table, env_prefix, &config->settings);
    if (status != UCS_OK) {
        free(config);
        return status;
    }
    *config_p = config;
    return UCS_OK;
}

void ucp_config_release(ucp_config_t *config)
{
    while (!ucs_list_is_empty(&config->changes)) {
        free(ucs_list_extract_head(&config->changes, ucp_config_change_t, link));
    }
    ucs_settings_release(&ucp_settings_table, &config->settings);
    free(config);
}

/*
 * Programs set many names that mean nothing here, and some fail if one is refused. So a name that
 * is not ucp's is kept for whichever transport knows it, as UCX does.
 */
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value)
{
    ucs_status_t status = ucs_settings_set(&ucp_settings_table, &config->settings, name, value);
    if (status == UCS_ERR_NO_ELEM) {
        status = ucs_global_opts_set_value(name, value);
    }
    if (status != UCS_ERR_NO_ELEM) {
        return status;
    }

    size_t name_size = strlen(name) + 1, value_size = strlen(value) + 1;
    ucp_config_change_t *change = malloc(sizeof(*change) + name_size + value_size);
    if (change == NULL) {
        return ucs_no_memory("a setting");
    }
    change->value = memcpy(mempcpy(change->name, name, name_size), value, value_size);
    ucs_list_add_tail(&config->changes, &change->link);
    return UCS_OK;
}

ucs_status_t ucp_config_apply(const ucp_config_t *config, void *uct_config)
{
    ucp_config_change_t *change;

    ucs_list_for_each (change, &config->changes, link) {
        ucs_status_t status = uct_config_modify(uct_config, change->name, change->value);
        if (status != UCS_OK && status != UCS_ERR_NO_ELEM) {
            return status;
        }
    }
    return UCS_OK;
}

void ucp_config_check_names(const ucp_config_t *config, const uct_component_h *components,
                            unsigned component_count)
{
    const ucs_settings_table_t *tables[UCP_MAX_SETTINGS_TABLES] = {&ucp_settings_table};
    ucs_settings_catalog_t catalog = {.tables = tables, .table_count = 1};
    uct_transport_info_t transport;
    ucp_config_change_t *change;

    for (unsigned i = 0; i < component_count; i++) {
        for (unsigned j = 0; uct_ext_transport_query(components[i], j, &transport); j++) {
            ucs_assert(catalog.table_count + 2 <= UCP_MAX_SETTINGS_TABLES);
            tables[catalog.table_count++] = j == 0 ? transport.md_settings : NULL;
            tables[catalog.table_count++] = transport.settings;
        }
    }
    ucs_settings_find_unused(&catalog, config->env_prefix, ucs_settings_log_unused, NULL);
    ucs_list_for_each (change, &config->changes, link) {
        ucs_settings_check_name(&catalog, change->name, ucs_settings_log_unused, NULL);
    }
}

void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t flags)
{
    ucp_config_change_t *change;

    ucs_settings_print(&ucp_settings_table, &config->settings, stream, title, flags);
    if (flags & UCS_CONFIG_PRINT_CONFIG) {
        ucs_list_for_each (change, &config->changes, link) {
            fprintf(stream, "UCX_%s=%s\n", change->name, change->value);
        }
    }
}

/* ucx_info -d: each memory domain, and what each transport can do on each of its devices. */
#include <tools/info/info.h>

#include <tools/domains.h>

#include <ucs/sys/sys.h>
#include <uct/ext.h>

#include <stdarg.h>

#define INFO_TEXT_MAX 160

typedef struct {
    const char *transport;
    unsigned device_types;
    uct_worker_h worker;
    unsigned shown;
} info_listing_t;

typedef struct {
    uint64_t flag;
    const char *name;
} info_flag_t;

static UCS_F_PRINTF(2, 3) void info_line(const char *label, const char *format, ...)
{
    va_list args;

    printf("# %20s: ", label);
    va_start(args, format);
    vprintf(format, args);
    va_end(args);
    putchar('\n');
}

static const char *info_join(char *text, uint64_t flags, const info_flag_t *names, const char *gap)
{
    char *end = text;

    for (; names->name != NULL; names++) {
        if (flags & names->flag) {
            end += sprintf(end, "%s%s", end == text ? "" : gap, names->name);
        }
    }
    return end == text ? "none" : text;
}

static const char *info_range(char *text, size_t min, size_t max)
{
    char low[UCS_SIZE_TEXT_MAX], high[UCS_SIZE_TEXT_MAX];

    ucs_size_to_text(min, low, sizeof(low));
    ucs_size_to_text(max, high, sizeof(high));
    if (min == 0 && max == SIZE_MAX) {
        return "unlimited";
    }
    sprintf(text, "%s%s%s", min == 0 ? "" : low, min == 0 ? "<= " : "..", high);
    return text;
}

static void info_print_limit(const char *label, bool supported, size_t max)
{
    char text[INFO_TEXT_MAX];

    if (supported) {
        info_line(label, "%s", info_range(text, 0, max));
    }
}

/* The operations of one family (put, get or am), whose attributes have no common type. */
typedef struct {
    const char *name;
    uint64_t short_flag, bcopy_flag, zcopy_flag;
    size_t max_short, max_bcopy, min_zcopy, max_zcopy, max_iov, opt_zcopy_align, align_mtu;
} info_family_t;

#define INFO_FAMILY(attr, family, FAMILY)                                                          \
    ((info_family_t){#family, UCT_IFACE_FLAG_##FAMILY##_SHORT, UCT_IFACE_FLAG_##FAMILY##_BCOPY,    \
                     UCT_IFACE_FLAG_##FAMILY##_ZCOPY, (attr)->cap.family.max_short,                \
                     (attr)->cap.family.max_bcopy, (attr)->cap.family.min_zcopy,                   \
                     (attr)->cap.family.max_zcopy, (attr)->cap.family.max_iov,                     \
                     (attr)->cap.family.opt_zcopy_align, (attr)->cap.family.align_mtu})

static const char *info_label(char *text, const char *first, const char *second)
{
    sprintf(text, "%s_%s", first, second);
    return text;
}

static void info_print_family(uint64_t flags, info_family_t family)
{
    char label[INFO_TEXT_MAX], text[INFO_TEXT_MAX];
    const char *name = family.name;

    info_print_limit(info_label(label, name, "short"), flags & family.short_flag, family.max_short);
    info_print_limit(info_label(label, name, "bcopy"), flags & family.bcopy_flag, family.max_bcopy);
    if (flags & family.zcopy_flag) {
        info_line(info_label(label, name, "zcopy"), "%s, up to %zu iov",
                  info_range(text, family.min_zcopy, family.max_zcopy), family.max_iov);
        info_print_limit(info_label(label, name, "opt_zcopy_align"), true, family.opt_zcopy_align);
        info_print_limit(info_label(label, name, "align_mtu"), true, family.align_mtu);
    }
}

static void info_print_atomic(const char *name, uint64_t bit, uint64_t ops32, uint64_t ops64)
{
    char label[INFO_TEXT_MAX];

    if ((ops32 | ops64) & bit) {
        info_line(info_label(label, "atomic", name), "%s%s%s bit", ops32 & bit ? "32" : "",
                  ops32 & ops64 & bit ? ", " : "", ops64 & bit ? "64" : "");
    }
}

static void info_print_atomics(const uct_iface_attr_t *attr)
{
    /* In the order of uct_atomic_op_t. */
    static const char *const posted[] = {"add", "and", "or", "xor"};
    static const char *const fetching[] = {"fadd", "fand", "for", "fxor", "swap", "cswap"};

    if (attr->cap.flags & (UCT_IFACE_FLAG_ATOMIC_CPU | UCT_IFACE_FLAG_ATOMIC_DEVICE)) {
        info_line("domain", "%s", attr->cap.flags & UCT_IFACE_FLAG_ATOMIC_CPU ? "cpu" : "device");
    }
    for (size_t op = 0; op < ucs_array_size(posted); op++) {
        info_print_atomic(posted[op], UCS_BIT(op), attr->cap.atomic32.op_flags,
                          attr->cap.atomic64.op_flags);
    }
    for (size_t op = 0; op < ucs_array_size(fetching); op++) {
        info_print_atomic(fetching[op], UCS_BIT(op), attr->cap.atomic32.fop_flags,
                          attr->cap.atomic64.fop_flags);
    }
}

/* Seconds as nanoseconds, with a slope if there is one. */
static const char *info_cost(char *text, ucs_linear_func_t cost, const char *variable)
{
    int length = sprintf(text, "%.0f", cost.c * 1e9);

    if (cost.m * 1e9 >= 1e-3) {
        sprintf(text + length, " + %.3f * %s", cost.m * 1e9, variable);
    }
    return text;
}

static void info_print_capabilities(const uct_iface_attr_t *attr)
{
    static const info_flag_t connections[] = {
        {UCT_IFACE_FLAG_CONNECT_TO_EP, "to ep"},
        {UCT_IFACE_FLAG_CONNECT_TO_IFACE, "to iface"},
        {0},
    };
    static const info_flag_t errors[] = {
        {UCT_IFACE_FLAG_ERRHANDLE_SHORT_BUF, "buffer (short)"},
        {UCT_IFACE_FLAG_ERRHANDLE_BCOPY_BUF, "buffer (bcopy)"},
        {UCT_IFACE_FLAG_ERRHANDLE_ZCOPY_BUF, "buffer (zcopy)"},
        {UCT_IFACE_FLAG_ERRHANDLE_AM_ID, "active-message id"},
        {UCT_IFACE_FLAG_ERRHANDLE_REMOTE_MEM, "remote access"},
        {UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE, "peer failure"},
        {UCT_IFACE_FLAG_EP_CHECK, "ep_check"},
        {UCT_IFACE_FLAG_EP_KEEPALIVE, "keepalive"},
        {0},
    };
    uint64_t flags = attr->cap.flags;
    char text[INFO_TEXT_MAX];

    puts("#      capabilities:");
    info_line("bandwidth", "%.2f/ppn + %.2f MB/sec", attr->bandwidth.shared / (1 << 20),
              attr->bandwidth.dedicated / (1 << 20));
    info_line("latency", "%s nsec", info_cost(text, attr->latency, "N"));
    info_line("overhead", "%.0f nsec", attr->overhead * 1e9);
    info_print_family(flags, INFO_FAMILY(attr, put, PUT));
    info_print_family(flags, INFO_FAMILY(attr, get, GET));
    info_print_family(flags, INFO_FAMILY(attr, am, AM));
    info_print_limit("am header", flags & UCT_IFACE_FLAG_AM_ZCOPY, attr->cap.am.max_hdr);
    info_print_atomics(attr);
    info_line("connection", "%s", info_join(text, flags, connections, ", "));
    info_line("device priority", "%u", attr->priority);
    info_line("device num paths", "%u", attr->dev_num_paths);
    info_line("max eps", "%s", ucs_size_to_text(attr->max_num_eps, text, sizeof(text)));
    info_line("device address", "%zu bytes", attr->device_addr_len);
    if (flags & UCT_IFACE_FLAG_CONNECT_TO_IFACE) {
        info_line("iface address", "%zu bytes", attr->iface_addr_len);
    }
    if (flags & UCT_IFACE_FLAG_CONNECT_TO_EP) {
        info_line("ep address", "%zu bytes", attr->ep_addr_len);
    }
    info_line("error handling", "%s", info_join(text, flags, errors, ", "));
}

static void info_print_names(const uct_tl_resource_desc_t *resource)
{
    printf("#      Transport: %s\n", resource->tl_name);
    printf("#         Device: %s\n", resource->dev_name);
    printf("#           Type: %s\n", uct_device_type_names[resource->dev_type]);
    if (resource->sys_device == UCS_SYS_DEVICE_ID_UNKNOWN) {
        puts("#  System device: <unknown>\n#");
    } else {
        printf("#  System device: %s (%d)\n#\n", ucs_topo_sys_device_get_name(resource->sys_device),
               resource->sys_device);
    }
}

static void info_print_resource(uct_md_h md, uct_worker_h worker,
                                const uct_tl_resource_desc_t *resource)
{
    uct_iface_attr_t attr;
    ucs_status_t status;
    uct_iface_h iface;

    info_print_names(resource);
    status = tools_iface_open(md, worker, resource, NULL, NULL, &iface);
    if (status == UCS_OK) {
        info_check(uct_iface_query(iface, &attr), "query an interface");
        info_print_capabilities(&attr);
        uct_iface_close(iface);
    } else {
        printf("#   < failed to open interface: %s >\n", ucs_status_string(status));
    }
    puts("#");
}

static void info_print_memory_types(const uct_md_attr_t *attr)
{
    const uint64_t sets[] = {attr->cap.access_mem_types, attr->cap.alloc_mem_types,
                             attr->cap.reg_mem_types, attr->cap.detect_mem_types};
    static const info_flag_t uses[] = {{1, "access"}, {2, "alloc"}, {4, "reg"}, {8, "detect"}, {0}};
    const char *gap = "";
    char text[INFO_TEXT_MAX];

    printf("# %20s: ", "memory types");
    for (int type = 0; type < UCS_MEMORY_TYPE_LAST; type++) {
        uint64_t used = 0;

        for (size_t i = 0; i < ucs_array_size(sets); i++) {
            used |= (sets[i] >> type & 1) << i;
        }
        if (used != 0) {
            printf("%s%s (%s)", gap, ucs_memory_type_names[type], info_join(text, used, uses, ","));
            gap = ", ";
        }
    }
    putchar('\n');
}

static void info_print_domain(const tools_domain_t *domain)
{
    char limit[INFO_TEXT_MAX], cost[INFO_TEXT_MAX];
    uct_md_attr_t attr;

    info_check(uct_md_query(domain->md, &attr), "query a memory domain");
    printf("#\n# Memory domain: %s\n", domain->name);
    printf("#     Component: %s\n", attr.component_name);
    info_print_limit("allocate", attr.cap.flags & UCT_MD_FLAG_ALLOC, attr.cap.max_alloc);
    if (attr.cap.flags & UCT_MD_FLAG_REG) {
        info_line("register", "%s, cost: %s nsec", info_range(limit, 0, attr.cap.max_reg),
                  info_cost(cost, attr.reg_cost, "N"));
    }
    if (attr.cap.flags & UCT_MD_FLAG_NEED_RKEY) {
        info_line("remote key", "%zu bytes", attr.rkey_packed_size);
    }
    if (attr.cap.flags & UCT_MD_FLAG_NEED_MEMH) {
        puts("#           local memory handle is required for zcopy");
    }
    if (attr.cap.flags & UCT_MD_FLAG_RKEY_PTR) {
        puts("#           rkey_ptr is supported");
    }
    info_print_memory_types(&attr);
    puts("#");
}

static bool info_is_listed(const info_listing_t *listing, const uct_tl_resource_desc_t *resource)
{
    return (listing->device_types & UCS_BIT(resource->dev_type)) &&
           (listing->transport == NULL || tools_resource_is_called(resource, listing->transport));
}

static bool info_visit_domain(const tools_domain_t *domain, void *arg)
{
    info_listing_t *listing = arg;
    unsigned shown_before = listing->shown;

    for (unsigned i = 0; i < domain->resource_count; i++) {
        const uct_tl_resource_desc_t *resource = &domain->resources[i];

        if (!info_is_listed(listing, resource)) {
            continue;
        }
        if (listing->shown++ == shown_before) {
            info_print_domain(domain);
        }
        info_print_resource(domain->md, listing->worker, resource);
    }
    return false;
}

/* Only UCP uses an accelerator. Each of its transports is shown with the domain that UCX has. */
static void info_print_accel(info_listing_t *listing, const uct_accel_t *accel, bool is_ipc)
{
    const uint64_t own_types = is_ipc ? 0 : accel->memory_types;
    const uct_md_attr_t attr = {
        .cap.access_mem_types =
            is_ipc ? accel->ipc_types : own_types | UCS_BIT(UCS_MEMORY_TYPE_HOST),
        .cap.alloc_mem_types = own_types,
        .cap.detect_mem_types = own_types,
    };
    const char *suffix = is_ipc ? "ipc" : "cpy";
    uct_tl_resource_desc_t resource = {
        .dev_type = is_ipc ? UCT_DEVICE_TYPE_SHM : UCT_DEVICE_TYPE_ACC,
        .sys_device = UCS_SYS_DEVICE_ID_UNKNOWN,
    };

    snprintf(resource.tl_name, sizeof(resource.tl_name), "%s",
             is_ipc ? accel->ipc_name : accel->copy_name);
    snprintf(resource.dev_name, sizeof(resource.dev_name), "%s", accel->name);
    if (!info_is_listed(listing, &resource) || accel->count_devices() == 0) {
        return;
    }
    listing->shown++;
    printf("#\n# Memory domain: %s_%s\n", accel->name, suffix);
    printf("#     Component: %s_%s\n", accel->name, suffix);
    info_print_limit("allocate", !is_ipc, SIZE_MAX);
    info_print_memory_types(&attr);
    puts("#");
    info_print_names(&resource);
    puts("#      capabilities:");
    info_line("bandwidth", "%.2f/ppn + 0.00 MB/sec",
              (is_ipc ? accel->costs.device_bandwidth : accel->costs.host_bandwidth) / (1 << 20));
    info_line("latency", "%.0f nsec", accel->costs.latency * 1e9);
    info_line("overhead", "%.0f nsec", accel->costs.overhead * 1e9);
    info_line("GPUs", "%u", accel->count_devices());
    puts("#           only UCP can use this transport\n#");
}

static void info_print_accels(info_listing_t *listing, uint64_t types)
{
    while (types != 0) {
        const uct_accel_t *accel = uct_ext_accel(__builtin_ctzl(types));

        info_print_accel(listing, accel, false);
        if (accel->ipc_name != NULL) {
            info_print_accel(listing, accel, true);
        }
        types &= ~accel->memory_types;
    }
}

void info_print_devices(void)
{
    const char *transport = info_option("transport");
    info_listing_t listing = {.transport = transport, .device_types = info_device_types()};
    uint64_t device_memory_types = 0;
    ucs_async_context_t *async;
    ucs_status_t status;

    /* A domain lists only the types whose modules were loaded when it was opened. */
    if (uct_ext_is_compatible()) {
        info_check(uct_ext_accels_load(&device_memory_types), "load the modules for GPUs");
    }
    info_check(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async),
               "create an async context");
    info_check(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &listing.worker),
               "create a worker");
    status = tools_domains_walk(info_visit_domain, &listing);
    uct_worker_destroy(listing.worker);
    ucs_async_context_destroy(async);
    info_print_accels(&listing, device_memory_types);

    if (status != UCS_OK) {
        printf("# < failed to open a memory domain: %s >\n", ucs_status_string(status));
    }
    if (transport != NULL && listing.shown == 0) {
        info_fail("no device has the transport '%s'", transport);
    }
}

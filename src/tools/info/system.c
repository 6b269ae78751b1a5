/* ucx_info -v, -b, -y, -s, -M and -T: the library, and the host that it runs on. */
#include <tools/info/info.h>

#include <tools/domains.h>

#include <ucp/api/ucp.h>

#include <ucs/config/machine.h>
#include <ucs/sys/sys.h>
#include <ucs/time/time.h>

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

const char *info_library_path(void)
{
    Dl_info library = {.dli_fname = "unknown"};

    /*
     * Look up a string of the library's, since a function's address may be a PLT stub in this tool.
     */
    dladdr(ucs_status_string(UCS_OK), &library);
    return library.dli_fname;
}

void info_print_version(void)
{
    printf("# Library version: %s\n", ucp_get_version_string());
    printf("# Library path: %s\n", info_library_path());
    printf("# API headers version: %d.%d.0\n", UCP_API_MAJOR, UCP_API_MINOR);
    printf("# Laneway version: %s%s\n", PACKAGE_VERSION,
           info_library_is_ours() ? "" : " (of this tool only: the library is another)");
    printf("# Configured with: %s\n", info_configure_arguments);
}

void info_print_build(void)
{
    for (size_t i = 0; info_build_macros[i][0] != NULL; i++) {
        printf("#define %-25s %s\n", info_build_macros[i][0], info_build_macros[i][1]);
    }
}

#define INFO_TYPE(type) #type, sizeof(type)

void info_print_types(void)
{
    /* A size of 0 makes a title. */
    static const info_choice_t types[] = {
        {"UCS:", 0},
        {INFO_TYPE(ucs_callbackq_t)},
        {INFO_TYPE(ucs_cpu_set_t)},
        {INFO_TYPE(ucs_list_link_t)},
        {INFO_TYPE(ucs_sock_addr_t)},
        {INFO_TYPE(ucs_status_t)},
        {"\nUCT:", 0},
        {INFO_TYPE(uct_completion_t)},
        {INFO_TYPE(uct_ep_t)},
        {INFO_TYPE(uct_iface_attr_t)},
        {INFO_TYPE(uct_iface_ops_t)},
        {INFO_TYPE(uct_iface_t)},
        {INFO_TYPE(uct_iov_t)},
        {INFO_TYPE(uct_md_attr_t)},
        {INFO_TYPE(uct_pending_req_t)},
        {INFO_TYPE(uct_rkey_bundle_t)},
        {INFO_TYPE(uct_tl_resource_desc_t)},
        {"\nUCP:", 0},
        {INFO_TYPE(ucp_dt_iov_t)},
        {INFO_TYPE(ucp_ep_params_t)},
        {INFO_TYPE(ucp_params_t)},
        {INFO_TYPE(ucp_request_param_t)},
        {INFO_TYPE(ucp_tag_recv_info_t)},
        {INFO_TYPE(ucp_worker_params_t)},
    };
    static const char dots[] = "......................................";

    for (const info_choice_t *type = types; type < types + ucs_array_size(types); type++) {
        if (type->value == 0) {
            puts(type->name);
        } else {
            printf("    sizeof(%s) = %s %lu\n", type->name, dots + strlen(type->name), type->value);
        }
    }
}

void info_print_system(void)
{
    /* The properties that a section of ucx.conf can be conditional on. */
    static const char *const facts[] = {"CPU vendor", "CPU model", "Product name"};
    struct timespec tick = {.tv_nsec = 1};
    struct utsname kernel = {0};
    char answer[UCS_MACHINE_FACT_MAX];

    clock_getres(CLOCK_MONOTONIC, &tick);
    uname(&kernel);
    printf("# Timer frequency: %.3f MHz\n", 1e3 / tick.tv_nsec);
    for (size_t i = 0; i < ucs_array_size(facts); i++) {
        ucs_machine_fact(facts[i], answer);
        printf("# %s: %s\n", facts[i], answer);
    }
    printf("# CPUs online: %ld\n", sysconf(_SC_NPROCESSORS_ONLN));
    printf("# Page size: %zu\n", ucs_sys_page_size());
    printf("# Kernel: %s %s %s\n", kernel.sysname, kernel.release, kernel.machine);
}

void info_print_copy_speed(void)
{
    puts("# Memcpy bandwidth:");
    for (size_t size = 4096; size <= 256ul << 20; size *= 2) {
        char *buffer = malloc(2 * size);
        ucs_time_t began_ns, passed_ns;
        double bytes = 0;

        if (buffer == NULL) {
            info_fail("cannot allocate %zu bytes to copy", 2 * size);
        }
        memset(buffer, 1, 2 * size);
        began_ns = ucs_time_now_ns();
        do {
            /* A megabyte or more for each reading of the clock. */
            for (size_t done = 0; done < 1 << 20; done += size) {
                memcpy(buffer + size, buffer, size);
                __asm__ volatile("" : : "r"(buffer) : "memory");
                bytes += size;
            }
        } while ((passed_ns = ucs_time_now_ns() - began_ns) < 20 * UCS_NSEC_PER_MSEC);
        printf("#     %10zu bytes: %.3f MB/s\n", size, bytes / (1 << 20) * 1e9 / passed_ns);
        free(buffer);
    }
}

static bool info_ignore_domain(const tools_domain_t *domain, void *arg)
{
    return false;
}

void info_print_topology(void)
{
    /* A device enters the topology table only when a memory domain lists it. */
    info_check(tools_domains_walk(info_ignore_domain, NULL), "list the devices");
    puts("#\n# System topology\n#");
    ucs_topo_print_info(stdout);
}

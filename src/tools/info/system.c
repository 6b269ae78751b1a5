/* ucx_info -v, -b, -s and -T: the library, and the host that it runs on. */
#include <tools/info/info.h>

#include <tools/domains.h>

#include <ucp/api/ucp.h>

#include <ucs/sys/sys.h>

#include <dlfcn.h>
#include <string.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

void info_print_version(void)
{
    Dl_info library = {.dli_fname = "unknown"};

    /* A string of the library's, since a function's address may be a stub of ours. */
    dladdr(ucs_status_string(UCS_OK), &library);
    printf("# Library version: %s\n", ucp_get_version_string());
    printf("# Library path: %s\n", library.dli_fname);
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

/* Prints the first processor's value for one of two keys, as x86-64 and AArch64 call it. */
static void info_print_cpu_fact(const char *label, const char *key, const char *other_key)
{
    FILE *file = fopen("/proc/cpuinfo", "re");
    char value[128] = "unknown";
    char line[256];

    while (file != NULL && fgets(line, sizeof(line), file) != NULL) {
        if (strncmp(line, key, strlen(key)) == 0 ||
            strncmp(line, other_key, strlen(other_key)) == 0) {
            sscanf(line, "%*[^:]: %127[^\n]", value);
            break;
        }
    }
    printf("# %s: %s\n", label, value);
    if (file != NULL) {
        fclose(file);
    }
}

void info_print_system(void)
{
    struct timespec tick = {.tv_nsec = 1};
    struct utsname kernel = {0};
    char product[128];

    clock_getres(CLOCK_MONOTONIC, &tick);
    uname(&kernel);
    if (ucs_sys_read_file(product, sizeof(product), "/sys/class/dmi/id/product_name") <= 0) {
        strcpy(product, "unknown");
    }

    printf("# Timer frequency: %.3f MHz\n", 1e3 / tick.tv_nsec);
    info_print_cpu_fact("CPU vendor", "vendor_id", "CPU implementer");
    info_print_cpu_fact("CPU model", "model name", "CPU part");
    printf("# Product name: %s\n", product);
    printf("# CPUs online: %ld\n", sysconf(_SC_NPROCESSORS_ONLN));
    printf("# Page size: %zu\n", ucs_sys_page_size());
    printf("# Kernel: %s %s %s\n", kernel.sysname, kernel.release, kernel.machine);
}

static bool info_pass_by(const tools_domain_t *domain, void *arg)
{
    return false;
}

void info_print_topology(void)
{
    /* Listing devices is what makes them known. */
    info_check(tools_domains_walk(info_pass_by, NULL), "list the devices");
    puts("#\n# System topology\n#");
    ucs_topo_print_info(stdout);
}

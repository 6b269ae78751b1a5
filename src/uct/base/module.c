#include <uct/base/module.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

/* Finds the file where it is installed, or where libtool builds it. */
static bool uct_module_find(char path[PATH_MAX])
{
    static const char *const places[] = {"laneway", "../src/uct/ib/.libs"};
    Dl_info info;

    const char *slash = dladdr(places, &info) ? strrchr(info.dli_fname, '/') : NULL;
    for (size_t i = 0; slash != NULL && i < ucs_array_size(places); i++) {
        snprintf(path, PATH_MAX, "%.*s/%s/libuct_ib.so", (int)(slash - info.dli_fname),
                 info.dli_fname, places[i]);
        if (access(path, F_OK) == 0 || (errno != ENOENT && errno != ENOTDIR)) {
            return true;
        }
    }
    return false;
}

/* On NULL, says why, and leaves errno set if that was a shortage. */
static uct_component_h uct_module_load(uct_port_fault_t *fault)
{
    char path[PATH_MAX];

    if (!uct_module_find(path)) {
        *fault = (uct_port_fault_t){"this Laneway has no RDMA module",
                                    "build it with rdma-core's headers (libibverbs-dev)"};
        errno = 0;
        return NULL;
    }

    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    uct_component_h component = module != NULL ? dlsym(module, UCT_MODULE_SYMBOL) : NULL;
    if (component != NULL && component->magic == UCT_COMPONENT_MAGIC) {
        return component;
    }

    /* dlerror() sets errno. */
    errno = 0;
    const char *why = component == NULL ? dlerror() : NULL;
    const int error = errno;
    snprintf(fault->cause, sizeof(fault->cause), "the RDMA module does not load: %s",
             why ?: "it belongs to another release");
    fault->cure = why != NULL ? "install rdma-core (libibverbs1 and ibverbs-providers), and keep "
                                "broken or older copies out of LD_LIBRARY_PATH"
                              : "install Laneway again";
    errno = error;
    return NULL;
}

static unsigned uct_module_list_no_mds(uct_md_resource_desc_t *list, unsigned max)
{
    return 0;
}

static ucs_status_t uct_module_open_no_md(uct_component_h component, const char *name,
                                          const void *settings, uct_md_h *md_p)
{
    ucs_error("there is no RDMA device '%s', since the RDMA module is not loaded", name);
    return UCS_ERR_NO_DEVICE;
}

static bool uct_module_explain_port(const char *port, uct_port_fault_t *fault)
{
    if (uct_module_load(fault) != NULL) {
        *fault = (uct_port_fault_t){"the RDMA module did not load at first",
                                    "see the warning before this one"};
    }
    return true;
}

uct_component_h uct_module_component(void)
{
    static const uct_transport_t *const none[] = {NULL};
    static struct uct_component absent = {.magic = UCT_COMPONENT_MAGIC,
                                          .name = "ib",
                                          .transports = none,
                                          .list_mds = uct_module_list_no_mds,
                                          .md_open = uct_module_open_no_md,
                                          .explain_port = uct_module_explain_port};
    uct_port_fault_t fault;

    /* A host without RDMA needs no word of it. ucp warns once a port goes unused. */
    uct_component_h component = uct_module_load(&fault);
    if (component == NULL) {
        ucs_log(ucs_errno_is_shortage(errno) ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DEBUG,
                "no RDMA transports: %s%s", fault.cause, ucs_errno_cure(errno));
    }
    return component ?: &absent;
}

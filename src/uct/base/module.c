/* The list of modules, and how they are found and loaded. Any thread may call this. */
#include <uct/base/module.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    struct uct_component placeholder; /* used if the module does not load; has the module's name */
    const char *title;                /* what messages call the module */
    const char *cure_if_not_built;
    const char *cure_if_not_loaded;
} uct_module_t;

static unsigned uct_module_list_no_mds(uct_md_resource_desc_t *list, unsigned max)
{
    return 0;
}

static ucs_status_t uct_module_open_no_md(uct_component_h component, const char *name,
                                          const void *settings, uct_md_h *md_p)
{
    const char *title = ucs_container_of(component, uct_module_t, placeholder)->title;

    ucs_error("there is no %s device '%s', since the %s module is not loaded", title, name, title);
    return UCS_ERR_NO_DEVICE;
}

static bool uct_module_explain_port(const char *port, uct_port_fault_t *fault);

static const uct_transport_t *const uct_module_no_transports[] = {NULL};

#define UCT_MODULE_PLACEHOLDER(module_name)                                                        \
    .magic = UCT_COMPONENT_MAGIC, .name = (module_name), .transports = uct_module_no_transports,   \
    .list_mds = uct_module_list_no_mds, .md_open = uct_module_open_no_md

enum {
    UCT_MODULE_IB
};

/* A new module needs a row here, and a local.mk like that of src/uct/ib. */
static uct_module_t uct_modules[] = {
    [UCT_MODULE_IB] = {.placeholder = {UCT_MODULE_PLACEHOLDER("ib"),
                                       .explain_port = uct_module_explain_port},
                       .title = "RDMA",
                       .cure_if_not_built = "build it with rdma-core's headers (libibverbs-dev)",
                       .cure_if_not_loaded =
                           "install rdma-core (libibverbs1 and ibverbs-providers), and keep broken "
                           "or older copies out of LD_LIBRARY_PATH"},
};

/* Returns false only if the file is known not to exist. Other errors are left to dlopen(). */
static bool uct_module_find(const char *name, char path[PATH_MAX])
{
    Dl_info libuct;

    const char *slash = dladdr(uct_modules, &libuct) ? strrchr(libuct.dli_fname, '/') : NULL;
    if (slash == NULL) {
        return false;
    }
    snprintf(path, PATH_MAX, "%.*s/laneway/libuct_%s.so", (int)(slash - libuct.dli_fname),
             libuct.dli_fname, name);
    return access(path, F_OK) == 0 || (errno != ENOENT && errno != ENOTDIR);
}

/* On failure, returns NULL, fills in `fault`, and leaves errno set if a resource ran out. */
static uct_component_h uct_module_load(const uct_module_t *module, uct_port_fault_t *fault)
{
    char path[PATH_MAX], symbol[64];

    if (!uct_module_find(module->placeholder.name, path)) {
        snprintf(fault->cause, sizeof(fault->cause), "this Laneway has no %s module",
                 module->title);
        fault->cure = module->cure_if_not_built;
        errno = 0;
        return NULL;
    }

    snprintf(symbol, sizeof(symbol), "uct_%s_component", module->placeholder.name);
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    uct_component_h component = handle != NULL ? dlsym(handle, symbol) : NULL;
    if (component != NULL && component->magic == UCT_COMPONENT_MAGIC) {
        return component;
    }

    /* dlerror() sets errno. */
    errno = 0;
    const char *why = component == NULL ? dlerror() : NULL;
    const int error = errno;
    snprintf(fault->cause, sizeof(fault->cause), "the %s module does not load: %s", module->title,
             why ?: "it belongs to another release");
    fault->cure = why != NULL ? module->cure_if_not_loaded : "install Laneway again";
    errno = error;
    return NULL;
}

/* Without the RDMA module, the reason that it does not load is why every port is unused. */
static bool uct_module_explain_port(const char *port, uct_port_fault_t *fault)
{
    if (uct_module_load(&uct_modules[UCT_MODULE_IB], fault) != NULL) {
        *fault = (uct_port_fault_t){"the RDMA module did not load at first",
                                    "see the warning before this one"};
    }
    return true;
}

unsigned uct_module_count(void)
{
    return ucs_array_size(uct_modules);
}

uct_component_h uct_module_component(unsigned index)
{
    uct_module_t *module = &uct_modules[index];
    uct_port_fault_t fault;

    /* A host without the hardware needs no warning. ucp warns if an RDMA port goes unused. */
    uct_component_h component = uct_module_load(module, &fault);
    if (component == NULL) {
        ucs_log(ucs_errno_is_shortage(errno) ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DEBUG,
                "no %s transports: %s%s", module->title, fault.cause, ucs_errno_cure(errno));
    }
    return component ?: &module->placeholder;
}

/* A program that went on without the module would crash on its first device buffer. */
ucs_status_t uct_module_accel(const char *name, const uct_accel_t **accel_p)
{
    char path[PATH_MAX], symbol[64];

    *accel_p = NULL;
    if (!uct_module_find(name, path)) {
        return UCS_OK;
    }

    snprintf(symbol, sizeof(symbol), "uct_%s_accel", name);
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    uct_accel_load_t load = handle != NULL ? dlsym(handle, symbol) : NULL;
    if (load != NULL && load(UCT_EXT_VERSION, accel_p)) {
        return UCS_OK;
    }

    /* dlerror() sets errno. */
    errno = 0;
    const char *why = dlerror() ?: "it belongs to another release";
    const int error = errno;
    if (ucs_errno_is_shortage(error)) {
        ucs_error("the %s module does not load: %s%s", name, why, ucs_errno_cure(error));
        return ucs_status_from_errno(error);
    }
    ucs_log(load != NULL ? UCS_LOG_LEVEL_DEBUG : UCS_LOG_LEVEL_WARN, "no %s memory: %s", name, why);
    return UCS_OK;
}

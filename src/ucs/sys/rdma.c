#include <ucs/sys/rdma.h>

#include <ucs/sys/sys.h>

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

unsigned ucs_rdma_for_each_port(void (*visit)(const ucs_rdma_port_t *port, void *arg), void *arg)
{
    char pattern[PATH_MAX];
    const int prefix = snprintf(pattern, sizeof(pattern), "%.2000s/class/infiniband/",
                                getenv("SYSFS_PATH") ?: "/sys");
    glob_t paths;

    snprintf(pattern + prefix, sizeof(pattern) - prefix, "*/ports/*");
    if (glob(pattern, 0, NULL, &paths) != 0) {
        return 0;
    }

    const unsigned count = paths.gl_pathc;
    for (unsigned i = 0; i < count; i++) {
        const char *path = paths.gl_pathv[i], *device = path + prefix;
        ucs_rdma_port_t port;
        char line[sizeof(port.state)];

        /* The file holds a number too, as in "4: ACTIVE". */
        const bool is_known = ucs_sys_read_file(line, sizeof(line), "%s/state", path) > 0;
        snprintf(port.state, sizeof(port.state), "%s",
                 is_known ? line + strspn(line, "0123456789: ") : "unknown");
        snprintf(port.name, sizeof(port.name), "%.*s:%.8s",
                 (int)ucs_min(strcspn(device, "/"), 64ul), device, basename(path));
        port.may_be_active = !is_known || strcmp(port.state, "ACTIVE") == 0;
        visit(&port, arg);
    }
    globfree(&paths);
    return count;
}

/* How much memory the process may use. */
#include <ucs/sys/sys.h>

#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* Returns the lowest limit of a cgroup and its ancestors. Overwrites `path`. */
static size_t ucs_sys_cgroup_limit(const char *mount, char *path, const char *file)
{
    size_t limit = SIZE_MAX;

    for (char *end = path + strlen(path); end != NULL; end = strrchr(path, '/')) {
        long bytes;
        *end = '\0';
        if (ucs_sys_read_number(&bytes, "%s%s/%s", mount, path, file) == UCS_OK && bytes > 0) {
            limit = ucs_min(limit, (size_t)bytes);
        }
    }
    return limit;
}

/* A line is ID:CONTROLLERS:PATH. Version 2 of cgroups names no controllers. */
static size_t ucs_sys_cgroups_limit(void)
{
    char text[4096] = "", *rest = text, *line;
    size_t limit = SIZE_MAX;

    ucs_sys_read_file(text, sizeof(text), "/proc/self/cgroup");
    while ((line = strsep(&rest, "\n")) != NULL) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        size_t own = SIZE_MAX;
        if (line != NULL && *controllers == '\0') {
            own = ucs_sys_cgroup_limit("/sys/fs/cgroup", line, "memory.max");
        } else if (line != NULL && strstr(controllers, "memory") != NULL) {
            own = ucs_sys_cgroup_limit("/sys/fs/cgroup/memory", line, "memory.limit_in_bytes");
        }
        limit = ucs_min(limit, own);
    }
    return limit;
}

size_t ucs_sys_usable_memory(void)
{
    const int resources[] = {RLIMIT_AS, RLIMIT_DATA};
    size_t host = sysconf(_SC_PHYS_PAGES) * ucs_sys_page_size(), cgroups = ucs_sys_cgroups_limit();
    size_t usable = ucs_min(host, cgroups);

    for (size_t i = 0; i < ucs_array_size(resources); i++) {
        struct rlimit limit;
        if (getrlimit(resources[i], &limit) == 0) {
            usable = ucs_min(usable, limit.rlim_cur);
        }
    }
    return usable;
}

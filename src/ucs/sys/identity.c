/* Which host, namespaces and user this process has. What cannot change is read only once. */
#include <ucs/sys/sys.h>

#include <ucs/time/time.h>

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each is 0 until it has been read, and constant from then on. */
static uint64_t ucs_boot_id, ucs_host_id;

static char ucs_host_name[HOST_NAME_MAX + 1];

/*
 * Returns `is_done`, and saves errno in `shortage` if the call failed for lack of memory or
 * descriptors. A value that /proc lacks gets a default, but one that a later call could read must
 * not.
 */
static bool ucs_sys_note_result(bool is_done, int *shortage)
{
    *shortage = !is_done && ucs_errno_is_shortage(errno) ? errno : *shortage;
    return is_done;
}

static uint64_t ucs_sys_namespace(const char *path, int *shortage)
{
    struct stat info;

    return ucs_sys_note_result(stat(path, &info) == 0, shortage) ? info.st_ino : 0;
}

/* FNV-1a. */
static uint64_t ucs_sys_hash(const char *text)
{
    uint64_t hash = 0xcbf29ce484222325;

    while (*text != '\0') {
        hash = (hash ^ (uint8_t)*text++) * 0x100000001b3;
    }
    return hash;
}

static void ucs_sys_read_host_name(void)
{
    gethostname(ucs_host_name, sizeof(ucs_host_name) - 1);
}

const char *ucs_sys_host_name(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, ucs_sys_read_host_name);
    return ucs_host_name;
}

static uint64_t ucs_sys_find_host(int *shortage)
{
    uint64_t host =
        __atomic_load_n(&ucs_host_id, __ATOMIC_ACQUIRE); /* pairs with the store below */
    char text[64];

    if (host == 0) {
        /* Without /proc, the name is all that tells hosts apart. */
        bool has_id = ucs_sys_read_file(text, sizeof(text), "/proc/sys/kernel/random/boot_id") >= 0;
        uint64_t boot = ucs_sys_hash(
            ucs_sys_note_result(has_id, shortage) && text[0] != '\0' ? text : ucs_sys_host_name());

        host = boot ^ ucs_sys_namespace("/proc/self/ns/ipc", shortage);
        if (*shortage == 0) {
            __atomic_store_n(&ucs_boot_id, boot, __ATOMIC_RELAXED);
            __atomic_store_n(&ucs_host_id, host, __ATOMIC_RELEASE);
        }
    }
    return host;
}

uint64_t ucs_sys_host_id(void)
{
    return ucs_sys_find_host(&(int){0});
}

static uint64_t ucs_sys_find_user(int *shortage)
{
    char map[1024], *next = map;
    uint64_t user = geteuid();

    if (!ucs_sys_note_result(ucs_sys_read_file(map, sizeof(map), "/proc/self/uid_map") >= 0,
                             shortage)) {
        return user;
    }
    for (uint64_t count = 1; count > 0;) {
        uint64_t inside = strtoul(next, &next, 10), outside = strtoul(next, &next, 10);
        count = strtoul(next, &next, 10);
        if (user - inside < count) {
            return user - inside + outside;
        }
    }
    /* All users without a mapping look alike, so only the namespace tells them apart. */
    return ucs_sys_namespace("/proc/self/ns/user", shortage) << 32;
}

ucs_status_t ucs_sys_identify(ucs_identity_t *identity)
{
    int shortage = 0;

    identity->host = ucs_sys_find_host(&shortage);
    identity->network = __atomic_load_n(&ucs_boot_id, __ATOMIC_RELAXED) ^
                        ucs_sys_namespace("/proc/thread-self/ns/net", &shortage);
    identity->pid_ns = ucs_sys_namespace("/proc/self/ns/pid", &shortage);
    identity->user = ucs_sys_find_user(&shortage);
    return shortage == 0
               ? UCS_OK
               : ucs_sys_cannot("read this process's host and namespaces from /proc", shortage);
}

uint64_t ucs_sys_random64(void)
{
    static unsigned calls;
    char unique[80];
    uint64_t value;

    if (getrandom(&value, sizeof(value), GRND_NONBLOCK) != sizeof(value)) {
        /*
         * Early in boot, or in a strict sandbox: settle for a number that is unique, though not
         * secret.
         */
        snprintf(unique, sizeof(unique), "%lu %u %d %lx", ucs_time_now_ns(),
                 __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED), getpid(), ucs_sys_host_id());
        value = ucs_sys_hash(unique);
    }
    return value != 0 ? value : 1;
}

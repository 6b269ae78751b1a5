/* The checks of the host and of this process. They try things out where they can. */
#include <tools/info/doctor.h>

#include <ucp/api/ucp.h>

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define DOCTOR_LIBRARY         "libucp.so.0"
#define DOCTOR_MIN_DESCRIPTORS 4096
#define DOCTOR_MIN_LOCKED      (1ul << 30)
#define DOCTOR_SMALL_DEV_SHM   (64ul << 20) /* what a container gets by default */

static bool doctor_same_file(const char *path, const char *other_path)
{
    struct stat a, b;

    return stat(path, &a) == 0 && stat(other_path, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

/* Finds the libucp that a program would load if, unlike this tool, it had no run path. */
static bool doctor_find_library(char *path)
{
    char line[PATH_MAX];
    bool is_found = false;
    FILE *cache;

    for (const char *next = getenv("LD_LIBRARY_PATH") ?: ""; *next != '\0';) {
        int length = strcspn(next, ":;");

        snprintf(path, PATH_MAX, "%.*s%s/" DOCTOR_LIBRARY, length, next, length == 0 ? "." : "");
        if (access(path, R_OK) == 0) {
            return true;
        }
        next += length + (next[length] != '\0');
    }

    cache = popen("/sbin/ldconfig -p 2>/dev/null", "re");
    while (cache != NULL && fgets(line, sizeof(line), cache) != NULL) {
        is_found =
            is_found || sscanf(line, " " DOCTOR_LIBRARY " (%*[^)]) => %4095[^\n]", path) == 1;
    }
    if (cache != NULL) {
        pclose(cache);
    }
    return is_found;
}

void doctor_check_library(void)
{
    const char *ucs_path = info_library_path();
    Dl_info ucp = {.dli_fname = "unknown"};
    char folder[PATH_MAX] = "";
    char path[PATH_MAX + sizeof(DOCTOR_LIBRARY)];

    doctor_begin("library", NULL);
    dladdr(ucp_get_version_string(), &ucp);
    if (realpath(ucs_path, folder) != NULL) {
        *strrchr(folder, '/') = '\0';
    }
    sprintf(path, "%s/" DOCTOR_LIBRARY, folder);

    if (!info_library_is_ours() || !doctor_same_file(path, ucp.dli_fname)) {
        doctor_find(DOCTOR_PROBLEM, "another UCX is ahead of Laneway: loaded are %s and %s",
                    ucp.dli_fname, ucs_path);
        doctor_cure("take it out of LD_LIBRARY_PATH and LD_PRELOAD, or use laneway-run COMMAND");
    } else if (strstr(getenv("LD_PRELOAD") ?: "", "libucp.so") != NULL ||
               (doctor_find_library(path) && doctor_same_file(path, ucp.dli_fname))) {
        doctor_find(DOCTOR_OK, "programs load Laneway from %s", folder);
    } else {
        doctor_find(DOCTOR_WARNING, "programs do not load Laneway: the library path leads to %s",
                    doctor_find_library(path) ? path : "no " DOCTOR_LIBRARY);
        doctor_cure("use laneway-run COMMAND, or put %s first in LD_LIBRARY_PATH", folder);
    }
}

/* A child reads its parent's memory. Yama restricts that as it does a read between two ranks. */
int info_try_cma(void)
{
    char byte = 0;
    struct iovec iov = {&byte, 1};
    int status = 0;
    pid_t child;

    prctl(PR_SET_PTRACER, (unsigned long)getpid(), 0, 0, 0);
    child = fork();
    if (child == 0) {
        _exit(process_vm_readv(getppid(), &iov, 1, &iov, 1, 0) == 1 ? 0 : errno);
    }
    if (child < 0 || waitpid(child, &status, 0) < 0) {
        return errno;
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : EPERM;
}

void doctor_check_ptrace(void)
{
    const char *loss = "so large messages within this host are copied twice";
    int error = info_try_cma();
    long scope = 0;

    doctor_begin("ptrace", NULL);
    ucs_sys_read_number(&scope, "/proc/sys/kernel/yama/ptrace_scope");
    if (scope >= 2) {
        doctor_find(DOCTOR_WARNING, "kernel.yama.ptrace_scope is %ld, %s", scope, loss);
        doctor_cure("set it to 1 in /etc/sysctl.d, and %s",
                    scope == 2 ? "run sysctl --system" : "reboot");
    } else if (error != 0) {
        doctor_find(DOCTOR_WARNING, "process_vm_readv fails (%s), %s", strerror(error), loss);
        doctor_cure("allow it in the seccomp profile, or give the container --cap-add SYS_PTRACE");
    } else {
        doctor_find(DOCTOR_OK, "one process can read another's memory, as cma needs");
    }
}

void doctor_check_shared_memory(void)
{
    int fd = memfd_create("ucx_info", MFD_CLOEXEC);
    struct statvfs room;

    doctor_begin("shared memory", NULL);
    if (fd < 0) {
        doctor_find(DOCTOR_PROBLEM, "memfd_create fails (%s), so shm cannot work", strerror(errno));
        doctor_cure("allow it in the seccomp profile, or set UCX_TLS=^shm");
    } else {
        doctor_find(DOCTOR_OK, "memfd_create works, as shm needs");
        close(fd);
    }

    doctor_begin("/dev/shm", NULL);
    if (access("/dev/shm", W_OK) != 0 || statvfs("/dev/shm", &room) != 0) {
        doctor_find(DOCTOR_WARNING,
                    "it is not writable (%s); Laneway does not need it, but MPI may",
                    strerror(errno));
        doctor_cure("mount -t tmpfs -o mode=1777 tmpfs /dev/shm");
    } else if (room.f_blocks != 0 && room.f_bavail * room.f_frsize <= DOCTOR_SMALL_DEV_SHM) {
        doctor_find(DOCTOR_WARNING, "only %lu MiB are free; Laneway does not need it, but MPI may",
                    room.f_bavail * room.f_frsize >> 20);
        doctor_cure("delete what dead jobs left there, or give the container --shm-size=1g");
    } else {
        doctor_find(DOCTOR_OK, "it has room, which Laneway does not need but MPI may");
    }
}

void doctor_check_descriptors(void)
{
    struct rlimit limit = {0};

    doctor_begin("descriptors", NULL);
    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_cur >= DOCTOR_MIN_DESCRIPTORS) {
        return doctor_find(DOCTOR_OK, "a process may have %lu", limit.rlim_cur);
    }
    doctor_find(DOCTOR_WARNING, "a process may have %lu, enough for about %lu peers over tcp",
                limit.rlim_cur, limit.rlim_cur / 2);
    if (limit.rlim_max >= DOCTOR_MIN_DESCRIPTORS) {
        doctor_cure("ulimit -n %lu", limit.rlim_max);
    } else {
        doctor_cure("raise nofile in /etc/security/limits.conf, or LimitNOFILE of the service that "
                    "starts jobs");
    }
}

/* A privileged process may lock more than its limit. This touches no page. */
static bool doctor_can_lock(size_t length)
{
    void *memory =
        mmap(NULL, length, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    bool can = memory != MAP_FAILED && mlock2(memory, length, MLOCK_ONFAULT) == 0;

    if (memory != MAP_FAILED) {
        munmap(memory, length);
    }
    return can;
}

void doctor_check_locked_memory(bool has_rdma)
{
    size_t memory = sysconf(_SC_PHYS_PAGES) * ucs_sys_page_size();
    struct rlimit limit = {0};

    doctor_begin("locked memory", NULL);
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (!has_rdma) {
        doctor_find(DOCTOR_OK, "none is needed without RDMA");
    } else if (limit.rlim_cur >= memory || doctor_can_lock(memory)) {
        doctor_find(DOCTOR_OK, "RDMA may register any amount");
    } else {
        doctor_find(limit.rlim_cur < DOCTOR_MIN_LOCKED ? DOCTOR_PROBLEM : DOCTOR_WARNING,
                    "RDMA may register only %lu KiB", limit.rlim_cur >> 10);
        doctor_cure(
            "ulimit -l unlimited%s",
            limit.rlim_max == RLIM_INFINITY
                ? ""
                : ", after raising memlock in /etc/security/limits.conf, or LimitMEMLOCK of the "
                  "service that starts jobs (docker: --ulimit memlock=-1)");
    }
}

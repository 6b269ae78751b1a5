/* What the tests of registration need: mappings, and the ways in which a system restricts them. */
#pragma once

#include "support.h"

#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Writable memory, between two guards that keep the kernel from merging it with its neighbours. */
class Mapping
{
public:
    explicit Mapping(size_t size, int flags = MAP_PRIVATE | MAP_ANONYMOUS, int fd = -1) : size(size)
    {
        void *all = mmap(nullptr, size + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        require(all != MAP_FAILED, "addresses can be reserved");
        data = static_cast<uint8_t *>(all) + GUARD;
        replace(flags, fd);
    }
    Mapping(const Mapping &) = delete;
    ~Mapping()
    {
        munmap(data - GUARD, size + 2 * GUARD);
    }
    void replace(int flags = MAP_PRIVATE | MAP_ANONYMOUS, int fd = -1) const
    {
        require(mmap(data, size, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, 0) == data, "mmap");
    }
    void write(const Bytes &bytes) const
    {
        memcpy(data, bytes.data(), bytes.size());
    }
    Bytes read() const
    {
        return bytes_at(data, size);
    }

    static constexpr size_t GUARD = 64 * KiB;
    uint8_t *data;
    size_t size;
};

/* The program's own userfaultfd. */
struct Userfault {
    Userfault()
    {
        uffdio_api api{UFFD_API, UFFD_FEATURE_PAGEFAULT_FLAG_WP, 0};
        works = fd >= 0 && ioctl(fd, UFFDIO_API, &api) == 0;
    }
    Userfault(const Userfault &) = delete;
    ~Userfault()
    {
        close(fd);
    }
    bool take(const Mapping &memory) const
    {
        uffdio_register request{{(uintptr_t)memory.data, memory.size}, UFFDIO_REGISTER_MODE_WP, 0};
        return ioctl(fd, UFFDIO_REGISTER, &request) == 0;
    }

    int fd = syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
    bool works;
};

#define SKIP_WITHOUT_USERFAULTFD()                                                                 \
    if (!Userfault().works) {                                                                      \
        GTEST_SKIP() << "the system offers no userfaultfd with write protection";                  \
    }

/* For the rest of this thread's life, the system call gets this SECCOMP_RET_* answer. */
inline void filter_system_call(unsigned number, unsigned answer)
{
    sock_filter code[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
                          BPF_STMT(BPF_RET | BPF_K, answer),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    sock_fprog program{std::size(code), code};
    require(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
                prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0,
            "a system call can be filtered");
}

/* For the rest of the process's life: `ulimit -l`, which binds root and the model too. */
inline void limit_locked_memory(size_t size)
{
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    __user_cap_data_struct caps[_LINUX_CAPABILITY_U32S_3]{};
    rlimit limit{};

    syscall(SYS_capget, &header, caps);
    caps[0].effective &= ~(1U << CAP_IPC_LOCK);
    getrlimit(RLIMIT_MEMLOCK, &limit);
    limit.rlim_cur = size;
    require(syscall(SYS_capset, &header, caps) == 0 && setrlimit(RLIMIT_MEMLOCK, &limit) == 0,
            "locked memory can be limited");
    setenv("MLX5_MODEL_PIN_LIMIT", std::to_string(size).c_str(), 1);
}

/* Runs the body in a child, for what cannot be undone. */
#define EXPECT_IN_CHILD(...)                                                                       \
    EXPECT_TRUE(Child([&](const Channel &) {                                                       \
                    __VA_ARGS__();                                                                 \
                    return !testing::Test::HasFailure();                                           \
                }).succeeded())

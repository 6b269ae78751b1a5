/* The model's few needs of the operating system: time, mappings, settings and a log. No lock. */
#include "model.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

uint64_t model_now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

/* Bare system calls: a client's mmap hooks might send a command while we hold the lock. */
void *model_map(int fd, size_t size)
{
    long address = syscall(SYS_mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0L);

    return address == -1 ? NULL : (void *)address;
}

void model_unmap(void *address, size_t size)
{
    syscall(SYS_munmap, address, size);
}

uint64_t model_setting(const char *name, uint64_t fallback)
{
    const char *text = getenv(name);
    char *end;

    if (text == NULL || *text == '\0') {
        return fallback;
    }

    uint64_t value = strtoull(text, &end, 0);
    if (*end != '\0') {
        /* To carry on would run a different test from the one that was asked for. */
        dprintf(STDERR_FILENO, "mlx5 model: %s is '%s', not a number\n", name, text);
        _exit(125);
    }
    return value;
}

void model_log(const char *format, ...)
{
    char line[256];
    va_list args;

    if (model_setting("MLX5_MODEL_QUIET", 0)) {
        return;
    }

    va_start(args, format);
    vsnprintf(line, sizeof(line), format, args);
    va_end(args);
    dprintf(STDERR_FILENO, "mlx5 model [%d]: %s\n", getpid(), line);
}

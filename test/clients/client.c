/* The services of client.h. A failure leaves by _exit, which makes the launcher end the job. */
#include "client.h"

#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    BLANK = 0xff
}; /* in no payload */

int rank, ranks, left, right;

const size_t client_sizes[] = {0,    1,     8,     61,     256,     2040,
                               8193, 16384, 65537, 262147, 1048576, CLIENT_MAX_SIZE};

void client_fail(const char *format, ...)
{
    char text[2 * PATH_MAX];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    fprintf(stderr, "rank %d failed: %s\n", rank, text);
    _exit(1);
}

void client_join(int own_rank, int count)
{
    rank = own_rank;
    ranks = count;
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    if (ranks < 2) {
        client_fail("started alone");
    }
}

void client_run(const client_case_t *cases, void (*barrier)(void))
{
    for (; cases->name != NULL; cases++) {
        if (rank == 0) {
            printf("case: %s\n", cases->name);
            fflush(stdout);
        }
        cases->run();
        barrier();
    }
}

static bool is_ucx_library(const char *name)
{
    return strncmp(name, "libuc", 5) == 0 && name[5] != '\0' && strchr("ptsm", name[5]) != NULL &&
           (name[6] == '.' || name[6] == '_');
}

void client_prove_libraries(int own_rank)
{
    const char *wanted = getenv("EXPECT_UCP_DIR");
    char folder[PATH_MAX], line[PATH_MAX + 128], libucp[PATH_MAX] = "";
    FILE *maps = fopen("/proc/self/maps", "r");

    rank = own_rank;
    if (wanted == NULL || realpath(wanted, folder) == NULL || maps == NULL) {
        client_fail("EXPECT_UCP_DIR must name a folder, and /proc must be mounted");
    }
    while (fgets(line, sizeof(line), maps) != NULL) {
        line[strcspn(line, "\n")] = '\0';
        const char *path = strchr(line, '/'), *slash = strrchr(line, '/');

        if (path == NULL || !is_ucx_library(slash + 1)) {
            continue;
        }
        if (strncmp(path, folder, strlen(folder)) != 0 || path[strlen(folder)] != '/') {
            client_fail("loaded %s, which is not below %s", path, folder);
        }
        if (strncmp(slash, "/libucp.", 8) == 0) {
            snprintf(libucp, sizeof(libucp), "%s", path);
        }
    }
    fclose(maps);
    if (libucp[0] == '\0') {
        client_fail("loaded no libucp");
    }
    printf("rank %d ran on %s\n", rank, libucp);
    fflush(stdout);
}

/* It has no short period, so a fragment that lands at the wrong offset shows. */
static uint8_t payload_byte(size_t offset, unsigned seed)
{
    return (((uint32_t)offset * 2654435761U >> 16) + seed) % BLANK;
}

void client_fill(void *buffer, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i++) {
        ((uint8_t *)buffer)[i] = payload_byte(i, seed);
    }
}

void client_erase(void *buffer, size_t size)
{
    memset(buffer, BLANK, size + 1);
}

void *client_blank(size_t size)
{
    void *buffer = malloc(size + 1);

    if (buffer == NULL) {
        client_fail("no memory for %zu bytes", size);
    }
    client_erase(buffer, size);
    return buffer;
}

void *client_payload(size_t size, unsigned seed)
{
    void *buffer = client_blank(size);

    client_fill(buffer, size, seed);
    return buffer;
}

void client_expect_eq(int64_t actual, int64_t expected, const char *what, const char *file,
                      int line)
{
    if (actual != expected) {
        client_fail("%s:%d: %s is %lld, not %lld", file, line, what, (long long)actual,
                    (long long)expected);
    }
}

void client_expect_payload(const void *buffer, size_t size, unsigned seed, const char *file,
                           int line)
{
    const uint8_t *bytes = buffer;

    for (size_t i = 0; i <= size; i++) {
        uint8_t expected = i < size ? payload_byte(i, seed) : BLANK;

        if (bytes[i] != expected) {
            client_fail("%s:%d: byte %zu of %zu is %u, not %u", file, line, i, size, bytes[i],
                        expected);
        }
    }
}

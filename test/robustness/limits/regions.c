/* Regions that are unmapped at the worst moment, and what many allocations cost. */
#include "regions.h"

#include <ucp/api/ucpx.h>

#include <dirent.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define PAGE ((size_t)sysconf(_SC_PAGESIZE))

static const ucp_request_param_t plain;

region_t map_region(size_t size, unsigned flags)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = size,
                                   .flags = flags};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    region_t region = {0};
    void *key;
    size_t key_size;

    if (flags == 0) {
        params.address =
            mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
    EXPECT_EQ(ucp_mem_map(context, &params, &region.mem), UCS_OK);
    EXPECT_EQ(ucp_mem_query(region.mem, &attr), UCS_OK);
    EXPECT_EQ(ucp_rkey_pack(context, region.mem, &key, &key_size), UCS_OK);
    EXPECT(key_size <= sizeof(region.packed));
    memcpy(region.packed, key, key_size);
    ucp_rkey_buffer_release(key);
    region.base = attr.address;
    return region;
}

region_t share_region(size_t size, unsigned flags)
{
    region_t region;

    if (is_parent) {
        region = map_region(size, flags);
        tell(&region, sizeof(region));
    } else {
        hear(&region, sizeof(region));
        EXPECT_EQ(ucp_ep_rkey_unpack(ep, region.packed, &region.key), UCS_OK);
    }
    return region;
}

ucs_status_t put_and_flush(const region_t *region, const void *data, size_t size)
{
    return finish(ucp_put_nbx(ep, data, size, (uintptr_t)region->base, region->key, &plain))
               ?: finish(ucp_ep_flush_nbx(ep, &plain));
}

static void unmap_and_reuse(const region_t *region)
{
    EXPECT_EQ(ucp_mem_unmap(context, region->mem), UCS_OK);
    client_erase(region->base, MiB);
    client_fill(region->base, MiB, 5);
}

/* The peer's write is "slow" in the kernel, or the peer is "stopped" just before it, or dies. */
static void unmap_during_cma_put(void)
{
    connect_pair();
    region_t region = share_region(MiB, 0);
    if (!is_parent) {
        is_trapped = true;
        ucs_status_t status = put_and_flush(&region, client_payload(MiB, 4), MiB);
        EXPECT_EQ(status, has("stopped") ? UCS_ERR_INVALID_ADDR : UCS_OK);
        nudge();
        return;
    }

    await_nudge();
    unmap_and_reuse(&region);
    release_trapped_writer();
    EXPECT_PAYLOAD(region.base, MiB, 5);
}

static int let_the_parent_act_before_data(const struct iovec *remote)
{
    if (remote->iov_len == MiB) {
        nudge();
        await_nudge();
    }
    return 0;
}

static void unmap_during_cma_get(void)
{
    connect_pair();
    region_t region = share_region(MiB, 0);
    if (is_parent) {
        await_nudge();
        unmap_and_reuse(&region);
        nudge();
    } else {
        before_cma_read = let_the_parent_act_before_data;
        void *get =
            ucp_get_nbx(ep, client_blank(MiB), MiB, (uintptr_t)region.base, region.key, &plain);
        EXPECT_EQ(finish(get), UCS_ERR_INVALID_ADDR);
    }
    meet();
}

/* By the fifth read the put has found its region gone, and the parent's worker still there. */
static int let_the_parent_act_later(const struct iovec *remote)
{
    static unsigned reads;

    if (++reads == 5) {
        nudge();
        await_nudge();
    }
    return 0;
}

static void put_during_shutdown(void)
{
    connect_pair();
    region_t region = share_region(MiB, 0);
    if (is_parent) {
        unmap_and_reuse(&region);
        nudge();
        await_nudge();
        close_worker();
        nudge();
        await_nudge();
        return;
    }
    await_nudge();
    before_cma_read = let_the_parent_act_later;
    EXPECT_EQ(put_and_flush(&region, "x", 1), UCS_ERR_CONNECTION_RESET);
    AWAIT(failures > 0);
    EXPECT_EQ(failure, UCS_ERR_CONNECTION_RESET);
    nudge();
}

/* A thread that is about to write to these bytes is held up, and another thread unmaps. */
static struct {
    char *start;
    size_t size;
    sem_t is_reached, is_unmapped;
} trap;

static void hold_up_writer(void)
{
    struct timespec until;

    trap.size = 0;
    sem_post(&trap.is_reached);
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec++; /* an unmap that rightly waits for us never posts */
    sem_timedwait(&trap.is_unmapped, &until);
}

static void on_write_fault(int number)
{
    mprotect(trap.start, trap.size, PROT_READ | PROT_WRITE);
    hold_up_writer();
}

/* This takes the place of the C library's, by which tcp reads straight into a region. */
ssize_t trapped_recv(int fd, void *buffer, size_t size, int flags) __asm__("recv");

ssize_t trapped_recv(int fd, void *buffer, size_t size, int flags)
{
    if ((uintptr_t)buffer - (uintptr_t)trap.start < trap.size &&
        syscall(SYS_recvfrom, fd, &(char){0}, 1, MSG_PEEK, NULL, NULL) > 0) {
        hold_up_writer();
    }
    return syscall(SYS_recvfrom, fd, buffer, size, flags, NULL, NULL);
}

static void *unmap_when_trapped(void *region)
{
    sem_wait(&trap.is_reached);
    unmap_and_reuse(region);
    sem_post(&trap.is_unmapped);
    return NULL;
}

static void *start_write(const region_t *region)
{
    const uint64_t one = 1, address = (uintptr_t)region->base;
    const ucp_request_param_t word = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                      .datatype = ucp_dt_make_contig(sizeof(one))};
    const ucpx_signal_t signal = {address, region->key, 1, UCPX_SIGNAL_ADD, 0};
    size_t size = has("short") ? 8 : MiB;

    return has("atomic")
               ? ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, address, region->key, &word)
           : has("signal")
               ? ucpx_put_signal_nbx(ep, NULL, 0, 0, NULL, &signal, &plain)
               : ucp_put_nbx(ep, client_payload(size, 4), size, address, region->key, &plain);
}

/*
 * The write is a "short" or "long" put, an "atomic" or a "signal". With "self" the parent makes it,
 * and with "direct" it is held up in recv().
 */
static void unmap_in_another_thread(void)
{
    pthread_t thread = 0;

    connect_pair();
    region_t region = share_region(MiB, 0);
    if (is_parent && has("self")) {
        EXPECT_EQ(ucp_worker_get_address(worker, &peer_address, &(size_t){0}), UCS_OK);
        EXPECT_EQ(open_ep(), UCS_OK);
        EXPECT_EQ(ucp_ep_rkey_unpack(ep, region.packed, &region.key), UCS_OK);
    }
    if (is_parent) {
        trap.start = region.base + (has("long") ? MiB / 2 : 0);
        trap.size = has("long") ? MiB / 2 : PAGE;
        sem_init(&trap.is_reached, 0, 0);
        sem_init(&trap.is_unmapped, 0, 0);
        if (has("direct")) {
            trap.start = region.base;
            trap.size = MiB;
        } else {
            sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_write_fault}, NULL);
            mprotect(trap.start, trap.size, PROT_READ);
        }
        EXPECT_EQ(pthread_create(&thread, NULL, unmap_when_trapped, &region), 0);
    }
    if (is_parent == has("self")) {
        finish(start_write(&region));
        finish(ucp_ep_flush_nbx(ep, &plain));
    }
    meet();
    if (is_parent) {
        EXPECT_EQ(trap.size, 0);
        pthread_join(thread, NULL);
        EXPECT_PAYLOAD(region.base, MiB, 5);
    }
}

static size_t count_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    size_t count = 0;

    for (int c; (c = getc(maps)) != EOF;) {
        count += c == '\n';
    }
    fclose(maps);
    return count;
}

/* Counts the open descriptors, and the memory behind those that are files with no name. */
static size_t survey_descriptors(size_t *bytes)
{
    DIR *folder = opendir("/proc/self/fd");
    size_t count = 0;
    struct stat info;

    *bytes = 0;
    for (struct dirent *entry; (entry = readdir(folder)) != NULL; count++) {
        if (fstatat(dirfd(folder), entry->d_name, &info, 0) == 0 && S_ISREG(info.st_mode) &&
            info.st_nlink == 0) {
            *bytes += info.st_blocks * 512;
        }
    }
    closedir(folder);
    return count;
}

static void allocations_are_cheap(void)
{
    enum {
        COUNT = 3000
    };
    static region_t regions[COUNT];
    size_t before, full, after;
    void *pointer;

    EXPECT_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}), 0);
    connect_pair();
    size_t descriptors = survey_descriptors(&before), mappings = count_mappings();
    for (size_t i = 0; i < COUNT; i++) {
        regions[i] = share_region((1 + i % 4) * PAGE, UCP_MEM_MAP_ALLOCATE);
        if (!is_parent) {
            EXPECT_EQ(ucp_rkey_ptr(regions[i].key, (uintptr_t)regions[i].base, &pointer), UCS_OK);
            client_erase(pointer, PAGE - 1);
            client_fill(pointer, PAGE - 1, i);
        }
    }
    meet();
    EXPECT(survey_descriptors(&full) <= descriptors + 3);
    EXPECT(is_parent || count_mappings() <= mappings + 16);

    /* A child that frees its copy takes nothing from its parent. */
    pid_t child = is_parent ? fork() : -1;
    if (child == 0) {
        _exit(ucp_mem_unmap(context, regions[0].mem) != UCS_OK);
    }
    int status = 0;
    EXPECT(!is_parent || (waitpid(child, &status, 0) == child && status == 0));

    /* Some stay, and the peer keeps all its keys. */
    for (size_t i = 0; is_parent && i < COUNT; i++) {
        EXPECT_PAYLOAD(regions[i].base, PAGE - 1, i);
        EXPECT(i % 100 == 0 || ucp_mem_unmap(context, regions[i].mem) == UCS_OK);
    }
    survey_descriptors(&after);
    EXPECT(!is_parent || (full >= before + COUNT * PAGE && after < before + COUNT * PAGE / 10));
    meet();
    EXPECT(is_parent || put_and_flush(&regions[100], "x", 1) == UCS_OK);
    meet();
    EXPECT(!is_parent || regions[100].base[0] == 'x');
}

const client_case_t region_cases[] = {
    {"unmap-put", unmap_during_cma_put},       {"unmap-get", unmap_during_cma_get},
    {"unmap-thread", unmap_in_another_thread}, {"shutdown", put_during_shutdown},
    {"allocations", allocations_are_cheap},    {0}};

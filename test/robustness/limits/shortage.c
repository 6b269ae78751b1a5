/* Containers, and the lack of system calls, descriptors and memory. */
#include "pair.h"

#include <dirent.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

void deny(int call, int error)
{
    struct sock_filter program[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    struct sock_fprog filter = {COUNT_OF(program), program};

    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    EXPECT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
}

void limit(int resource, unsigned long value)
{
    struct rlimit limits;

    getrlimit(resource, &limits);
    limits.rlim_cur = value < limits.rlim_max ? value : limits.rlim_max;
    EXPECT_EQ(setrlimit(resource, &limits), 0);
}

static void deny_cma(void)
{
    deny(SYS_process_vm_readv, EPERM);
    deny(SYS_process_vm_writev, EPERM);
}

/* Each side puts into and gets from memory that the other's library has allocated. */
static void use_allocated_memory(void)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = 2 * MiB,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    const ucp_request_param_t plain = {0};
    void *sent = client_payload(MiB, 1), *got = client_blank(MiB), *key;
    uint64_t address, packed[128];
    ucp_rkey_h rkey;
    ucp_mem_h mem;
    size_t size;

    EXPECT_EQ(ucp_mem_map(context, &params, &mem), UCS_OK);
    EXPECT_EQ(ucp_mem_query(mem, &attr), UCS_OK);
    EXPECT_EQ(ucp_rkey_pack(context, mem, &key, &size), UCS_OK);
    client_erase(attr.address, MiB);
    tell(&attr.address, sizeof(attr.address));
    tell(key, size);
    hear(&address, sizeof(address));
    hear(packed, sizeof(packed));
    EXPECT_EQ(ucp_ep_rkey_unpack(ep, packed, &rkey), UCS_OK);

    EXPECT_EQ(finish(ucp_put_nbx(ep, sent, MiB, address, rkey, &plain)), UCS_OK);
    EXPECT_EQ(finish(ucp_ep_flush_nbx(ep, &plain)), UCS_OK);
    EXPECT_EQ(finish(ucp_get_nbx(ep, got, MiB, address, rkey, &plain)), UCS_OK);
    meet();
    EXPECT_PAYLOAD(got, MiB, 1);
    EXPECT_PAYLOAD(attr.address, MiB, 1);
    ucp_rkey_destroy(rkey);
    ucp_rkey_buffer_release(key);
    ucp_mem_unmap(context, mem);
}

/* Traffic goes on, whatever the options take away from the peer. */
static void traffic_flows(void)
{
    if (!is_parent && has("no-cma")) {
        deny_cma();
    }
    if (!is_parent && has("no-memfd")) {
        deny(SYS_memfd_create, EPERM);
    }
    if (!is_parent && has("no-file-size")) {
        limit(RLIMIT_FSIZE, 16384);
    }
    connect_pair();
    if (!is_parent && has("no-cma-later")) {
        deny_cma();
    }
    if (!is_parent && has("no-pages-later")) {
        deny(SYS_fallocate, ENOSPC);
    }
    if (is_parent && has("show")) {
        ucp_context_print_info(context, stdout);
        shell("ss -Hltn");
    }
    exchange();
    use_allocated_memory();
}

static void peer_is_unreachable(void)
{
    EXPECT_EQ(open_worker(), UCS_OK);
    swap_addresses();
    EXPECT_EQ(open_ep(), UCS_ERR_UNREACHABLE);
    meet();
}

static void too_much_is_refused(void)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = 16 * MiB * MiB,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_h mem;

    connect_pair();
    EXPECT_EQ(ucp_mem_map(context, &params, &mem), UCS_ERR_NO_MEMORY);
    use_allocated_memory();
}

unsigned count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    unsigned count = 0;

    while (folder != NULL && readdir(folder) != NULL) {
        count++;
    }
    EXPECT(folder != NULL && closedir(folder) == 0);
    return count;
}

void ration(unsigned spare)
{
    char text[64] = "";
    int taken[spare + 1];

    if (has("memory")) {
        FILE *sizes = fopen("/proc/self/statm", "re");
        EXPECT(sizes != NULL && fgets(text, sizeof(text), sizes) != NULL && fclose(sizes) == 0);
        limit(RLIMIT_AS, strtoul(text, NULL, 10) * getpagesize() + spare * 65536UL);
        return;
    }
    for (unsigned i = 0; i <= spare; i++) {
        taken[i] = dup(STDERR_FILENO);
    }
    for (unsigned i = 0; i <= spare; i++) {
        close(taken[i]);
    }
    limit(RLIMIT_NOFILE, taken[spare]);
}

static void end_rationing(void)
{
    limit(has("memory") ? RLIMIT_AS : RLIMIT_NOFILE, RLIM_INFINITY);
}

/* From nothing to a message that has left. */
static ucs_status_t attempt(void)
{
    ucs_status_t status = open_worker();

    if (status == UCS_OK && (status = open_ep()) == UCS_OK &&
        (status = finish(post_send("message", 8))) == UCS_OK) {
        status = finish(ucp_ep_flush_nbx(ep, &(ucp_request_param_t){0}));
    }
    close_worker();
    return status;
}

/* The ration grows until it is enough, so that each stage in turn is the one that runs short. */
static void each_stage_runs_short(void)
{
    unsigned spare = 0;
    char got[8];

    EXPECT_EQ(open_worker(), UCS_OK);
    swap_addresses();
    if (!is_parent) {
        EXPECT_EQ(finish(post_recv(got, sizeof(got))), UCS_OK);
        EXPECT_EQ(strcmp(got, "message"), 0);
        meet();
        return;
    }

    close_worker();
    unsigned descriptors = count_descriptors();
    for (ucs_status_t status = UCS_ERR_LAST; status != UCS_OK; spare++) {
        ration(spare);
        status = attempt();
        end_rationing();
        EXPECT_EQ(count_descriptors(), descriptors);
        EXPECT(spare < 1000);
    }
    EXPECT(spare > 1);
    nudge();
    await_nudge();
}

/* The peer sleeps through a second with no descriptor, or with "one", and then catches up. */
static void acceptor_runs_short(void)
{
    EXPECT_EQ(open_worker(), UCS_OK);
    swap_addresses();
    start_listening();
    if (is_parent) {
        await_nudge();
        dial();
        sleep(1);
        meet();
    } else {
        ration(has("one"));
        nudge();
        wakes = 0;
        double start_s = now_s();
        meet();
        EXPECT(wakes < 20 + 50 * (now_s() - start_s));
        end_rationing();
        dial();
    }
    exchange();
}

const client_case_t shortage_cases[] = {
    {"flows", traffic_flows},          {"unreachable", peer_is_unreachable},
    {"too-much", too_much_is_refused}, {"stages", each_stage_runs_short},
    {"acceptor", acceptor_runs_short}, {0}};

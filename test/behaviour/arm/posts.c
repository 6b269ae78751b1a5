/*
 * Usage: posts ls64|plain single|serialized|multi
 * Sends itself short messages and puts of every length over rc_mlx5 on the model, on a CPU with or
 * without LS64. It checks each payload, and prints how they were posted for test/behaviour/arm/run
 * to judge.
 */
#include "../../model/mlx5_model.h"
#include "ls64.h"

#include <uct/api/uct.h>
#include <uct/ib/device/md.h>

#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ID = 3,
    MAX_LENGTH = 256,
    /* Where inline data starts: behind the control segment, a put's address, and the count. */
    MESSAGE_OFFSET = 16 + 4,
    PUT_OFFSET = 16 + 16 + 4
};

typedef struct {
    size_t posts, blocks, st64b, locks;
} tally_t;

static uct_worker_h worker;
static uct_ep_h ep;
static uct_rkey_bundle_t key;
static uint8_t arrived[MAX_LENGTH]; /* by message or by put */
static __thread size_t num_locks;

/* Stands in for libc's, to count. */
int pthread_mutex_lock(pthread_mutex_t *mutex)
{
    static __thread __typeof__(&pthread_mutex_lock) next;

    if (next == NULL) {
        next = dlsym(RTLD_NEXT, "pthread_mutex_lock");
    }
    num_locks++;
    return next(mutex);
}

static void require(bool condition, const char *what)
{
    if (!condition) {
        printf("failed: %s\n", what);
        exit(1);
    }
}

static void check(ucs_status_t status)
{
    require(status == UCS_OK, ucs_status_string(status));
}

static void progress(void)
{
    if (uct_worker_progress(worker) == 0) {
        sched_yield();
    }
}

static ucs_status_t on_message(void *arg, void *data, size_t length, unsigned flags)
{
    require(length <= sizeof(arrived), "a message is no longer than it was sent");
    memcpy(arrived, data, length);
    return UCS_OK;
}

static uct_component_h find_component(const char *name)
{
    uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
    uct_component_h *components, found = NULL;
    unsigned count;

    check(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        check(uct_component_query(components[i], &attr));
        found = strcmp(attr.name, name) == 0 ? components[i] : found;
    }
    uct_release_component_list(components);
    require(found != NULL, "the RDMA module is loaded");
    return found;
}

/* Opens the device, and makes the key to `arrived`. */
static uct_md_h open_md(void)
{
    uct_component_h component = find_component("ib");
    uct_md_config_t *config;
    uct_md_h md;
    uct_mem_h memory;
    uint64_t packed[16];

    check(uct_md_config_read(component, NULL, NULL, &config));
    check(uct_md_open(component, "mlx5_0", config, &md));
    uct_config_release(config);
    if (getenv("MLX5_SHUT_UP_BF") != NULL) {
        /* That asks libmlx5 for uncached registers, which a thread domain would never get. */
        verbs_get_ctx(((uct_ib_md_t *)md)->context)->alloc_td = NULL;
    }
    check(uct_md_mem_reg(md, arrived, sizeof(arrived), UCT_MD_MEM_ACCESS_ALL, &memory));
    check(uct_md_mkey_pack(md, memory, packed));
    check(uct_rkey_unpack(component, packed, &key));
    return md;
}

static uct_iface_h open_iface(uct_md_h md)
{
    const uct_iface_params_t params = {.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE |
                                                     UCT_IFACE_PARAM_FIELD_DEVICE,
                                       .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
                                       .mode.device = {"rc_mlx5", "mlx5_0:1"}};
    uct_iface_config_t *config;
    uct_iface_h iface;

    check(uct_md_iface_config_read(md, "rc_mlx5", NULL, NULL, &config));
    check(uct_config_modify(config, "TX_QUEUE_LEN", "16")); /* so that many WQEs wrap */
    check(uct_iface_open(md, worker, &params, config, &iface));
    uct_config_release(config);
    check(uct_iface_set_am_handler(iface, ID, on_message, NULL, 0));
    uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    return iface;
}

static void connect_to_itself(uct_iface_h iface)
{
    uint64_t device[16], address[16];
    const uct_ep_params_t params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE |
                                                  UCT_EP_PARAM_FIELD_DEV_ADDR |
                                                  UCT_EP_PARAM_FIELD_IFACE_ADDR,
                                    .iface = iface,
                                    .dev_addr = (uct_device_addr_t *)device,
                                    .iface_addr = (uct_iface_addr_t *)address};

    check(uct_iface_get_device_address(iface, (uct_device_addr_t *)device));
    check(uct_iface_get_address(iface, (uct_iface_addr_t *)address));
    check(uct_ep_create(&params, &ep));
}

static ucs_status_t post(bool is_put, const uint8_t *data, size_t length)
{
    uint64_t header;

    memcpy(&header, data, sizeof(header));
    return is_put ? uct_ep_put_short(ep, data, length, (uintptr_t)arrived, key.rkey)
                  : uct_ep_am_short(ep, ID, header, data + sizeof(header), length - sizeof(header));
}

/* The model executes the ring, so only the trace shows that ST64B stored the right bytes. */
static void check_trace(size_t blocks, size_t offset, const uint8_t *data, size_t length)
{
    require(ls64_trace.count == blocks, "one ST64B for each block");
    for (size_t i = 0; i < blocks; i++) {
        require(ls64_trace.addresses[i] == ls64_trace.addresses[0] + i * LS64_BLOCK,
                "the blocks follow each other in the register");
    }
    require(memcmp(&ls64_trace.bytes[offset], data, length) == 0, "ST64B stores the payload");
}

static void transfer(bool is_put, size_t length, tally_t *tally)
{
    const size_t offset = is_put ? PUT_OFFSET : MESSAGE_OFFSET;
    const size_t blocks = (offset + length + LS64_BLOCK - 1) / LS64_BLOCK;
    uint8_t data[MAX_LENGTH];
    ucs_status_t status;

    require(length <= MAX_LENGTH, "the limits fit the buffers");
    for (size_t i = 0; i < sizeof(data); i++) {
        data[i] = 1 + (i + 7 * tally->posts) % 255;
    }
    memset(arrived, 0, sizeof(arrived));

    do {
        progress();
        num_locks = 0;
        status = post(is_put, data, length);
    } while (status == UCS_ERR_NO_RESOURCE);
    check(status);

    tally->posts++;
    tally->blocks += blocks;
    tally->locks += num_locks;
    tally->st64b += ls64_trace.count;
    if (ls64_trace.count != 0) {
        check_trace(blocks, offset, data, length);
        ls64_trace.count = 0;
    }

    while (uct_ep_flush(ep, 0, NULL) != UCS_OK ||
           __atomic_load_n(&arrived[length - 1], __ATOMIC_ACQUIRE) == 0) {
        progress();
    }
    require(memcmp(arrived, data, length) == 0, "the payload arrives");
}

/* libmlx5 tells the kernel by the offset how to map a doorbell page. The model's own is at 0. */
static const char *kind_of_uar(void)
{
    const size_t page = sysconf(_SC_PAGESIZE), pages_per_command = 256, uncached = 3;
    FILE *maps = fopen("/proc/self/maps", "r");
    const char *kind = "uncached";
    size_t start, end, offset, found = 0;
    char line[512];

    require(maps != NULL, "the process has maps");
    while (fgets(line, sizeof(line), maps) != NULL) {
        if (strstr(line, "mlx5-model-uar") != NULL &&
            sscanf(line, "%zx-%zx %*s %zx", &start, &end, &offset) == 3 && offset != 0) {
            kind = offset / page / pages_per_command == uncached ? kind : "combining";
            found++;
        }
    }
    fclose(maps);
    return found != 0 ? kind : "none";
}

int main(int argc, char **argv)
{
    const struct mlx5_model *model = mlx5_model_find();
    ucs_thread_mode_t thread_mode = UCS_THREAD_MODE_SINGLE;
    ucs_async_context_t *async;
    uct_iface_attr_t attr;
    tally_t tally = {0};

    require(argc == 3 && model != NULL, "two arguments, and the model");
    if (strcmp(argv[1], "ls64") == 0) {
        ls64_enable();
    }
    if (strcmp(argv[2], "single") != 0) {
        thread_mode =
            strcmp(argv[2], "multi") == 0 ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SERIALIZED;
    }

    check(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    check(uct_worker_create(async, thread_mode, &worker));
    uct_iface_h iface = open_iface(open_md());
    check(uct_iface_query(iface, &attr));
    connect_to_itself(iface);
    transfer(true, 1, &(tally_t){0}); /* behind the handshake */

    const uint64_t before = model->count(MLX5_MODEL_ANY, MLX5_MODEL_BLUEFLAME_EXACT);
    for (size_t length = sizeof(uint64_t); length <= attr.cap.am.max_short; length++) {
        transfer(false, length, &tally);
    }
    for (size_t length = 1; length <= attr.cap.put.max_short; length++) {
        transfer(true, length, &tally);
    }
    require(model->count(MLX5_MODEL_ANY, MLX5_MODEL_ERROR) == 0, "the model finds no fault");

    printf("posts=%zu blocks=%zu st64b=%zu locks=%zu copies=%zu uar=%s\n", tally.posts,
           tally.blocks, tally.st64b + ls64_trace.count, tally.locks,
           model->count(MLX5_MODEL_ANY, MLX5_MODEL_BLUEFLAME_EXACT) - before, kind_of_uar());
    uct_ep_destroy(ep);
    uct_iface_close(iface);
    return 0;
}

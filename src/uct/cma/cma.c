/* The cma memory domain and interface, and copies that check no region. See cma.h. */
#include <uct/cma/cma.h>

#include <uct/shm/shm_tuning.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define UCT_CMA_MAX_IOV 16

/* The kernel copies a little under 2 GiB at most in one system call. */
#define UCT_CMA_MAX_LENGTH (1UL << 30)

/* A check of the peer's process id holds for so long: no id is freed and reused this fast. */
#define UCT_CMA_TRUST_NS (100 * UCS_NSEC_PER_USEC)

/* A process id means the same to two processes with equal device addresses. */
typedef struct {
    uint64_t host;
    uint64_t pid_namespace;
    uint64_t user;
} uct_cma_device_address_t;

typedef struct __attribute__((packed)) {
    uint64_t id;
    int32_t pid;
    uint64_t id_address; /* where the process keeps the id while the interface is open */
} uct_cma_iface_address_t;

typedef struct {
    uct_base_iface_t super;
    uct_cma_device_address_t device_address;
} uct_cma_iface_t;

typedef struct {
    uct_costs_t costs;
} uct_cma_settings_t;

int uct_cma_ep_check_peer(uct_cma_ep_t *ep)
{
    uint64_t id = 0;
    struct iovec local = {&id, sizeof(id)}, remote = {(void *)ep->id_address, sizeof(id)};
    ucs_time_t now = ucs_time_now_ns();

    if (now < ep->trusted_until_ns) {
        return 0;
    }
    if (process_vm_readv(ep->pid, &local, 1, &remote, 1, 0) < 0 && errno != EFAULT) {
        return errno;
    }
    if (id != uct_base_ep_peer_id(&ep->super)) {
        return ESRCH;
    }
    ep->trusted_until_ns = now + UCT_CMA_TRUST_NS;
    return 0;
}

static int uct_cma_outcome(ssize_t copied, size_t length)
{
    return ucs_likely(copied == (ssize_t)length) ? 0 : copied < 0 ? errno : EFAULT;
}

int uct_cma_ep_read(uct_cma_ep_t *ep, const struct iovec *local, size_t count, struct iovec remote)
{
    return uct_cma_ep_check_peer(ep)
               ?: uct_cma_outcome(process_vm_readv(ep->pid, local, count, &remote, 1, 0),
                                  remote.iov_len);
}

int uct_cma_ep_write(uct_cma_ep_t *ep, const struct iovec *local, size_t count,
                     const struct iovec *remote, size_t length)
{
    return uct_cma_ep_check_peer(ep)
               ?: uct_cma_outcome(process_vm_writev(ep->pid, local, count, remote, 1, 0), length);
}

/* The level is DIAG, not ERROR: the endpoint stays usable, and ucp has another protocol to use. */
ucs_status_t uct_cma_ep_log_error(const uct_cma_ep_t *ep, struct iovec remote, int error)
{
    ucs_diag("cma cannot copy %zu bytes at %p in process %d: %s%s", remote.iov_len, remote.iov_base,
             ep->pid, strerror(error),
             error == EPERM || error == ENOSYS ? "; allow process_vm_readv, or set UCX_TLS=^cma"
                                               : "");
    return error == ESRCH    ? UCS_ERR_CONNECTION_RESET
           : error == EFAULT ? UCS_ERR_INVALID_ADDR
                             : UCS_ERR_IO_ERROR;
}

/* Writes under a guard (see base/guard.h), and not at all once the peer has revoked the copy. */
static int uct_cma_write_guarded(uct_cma_ep_t *ep, uct_shared_t *shared, const struct iovec *local,
                                 size_t count, struct iovec remote)
{
    int error = EFAULT;

    /* We are this guard's only writer, so it is safe for us to initialise it. */
    if (!uct_guard_init(&shared->guard) || !uct_guard_enter(&shared->guard, remote)) {
        return ENOTSUP;
    }
    /* Pairs with the fence in uct_shared_revoke(). */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (__atomic_load_n(&shared->word, __ATOMIC_RELAXED) != UCT_SHARED_WORD_STOPPED) {
        error = uct_cma_ep_write(ep, local, count, &shared->guard.destination, remote.iov_len);
    }
    uct_guard_leave(&shared->guard);
    return error;
}

static ucs_status_t uct_cma_put_revocable(uct_base_ep_t *base_ep, uct_shared_t *shared,
                                          struct iovec local, uint64_t address)
{
    uct_cma_ep_t *ep = (uct_cma_ep_t *)base_ep;
    const struct iovec remote = {(void *)address, local.iov_len};

    int error = uct_cma_write_guarded(ep, shared, &local, 1, remote);
    return ucs_likely(error == 0) ? UCS_OK : uct_cma_ep_log_error(ep, remote, error);
}

static ucs_status_t uct_cma_copy(uct_ep_h tl_ep, const uct_iov_t *iov, size_t count,
                                 uint64_t remote_address, bool is_put)
{
    uct_cma_ep_t *ep = (uct_cma_ep_t *)tl_ep;
    struct iovec local[UCT_CMA_MAX_IOV];
    struct iovec remote = {.iov_base = (void *)remote_address};

    if (count > UCT_CMA_MAX_IOV) {
        return uct_base_ep_refuse("number of buffers", count, UCT_CMA_MAX_IOV);
    }
    for (size_t i = 0; i < count; i++) {
        local[i] = (struct iovec){iov[i].buffer, uct_iov_length(&iov[i])};
        remote.iov_len += local[i].iov_len;
    }
    if (remote.iov_len > UCT_CMA_MAX_LENGTH) {
        return uct_base_ep_refuse("length", remote.iov_len, UCT_CMA_MAX_LENGTH);
    }

    int error = is_put ? uct_cma_ep_write(ep, local, count, &remote, remote.iov_len)
                       : uct_cma_ep_read(ep, local, count, remote);
    return ucs_likely(error == 0) ? UCS_OK : uct_cma_ep_log_error(ep, remote, error);
}

static ucs_status_t uct_cma_put_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count,
                                      uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    return uct_cma_copy(ep, iov, count, address, true);
}

static ucs_status_t uct_cma_get_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count,
                                      uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    return uct_cma_copy(ep, iov, count, address, false);
}

static void uct_cma_iface_admit(const void *iface_address)
{
    const uct_cma_iface_address_t *address = iface_address;
    uct_cma_admit(address->pid, address->id);
}

static ucs_status_t uct_cma_ep_claim(uct_base_ep_t *base_ep, const void *device_address,
                                     const void *iface_address)
{
    const uct_cma_iface_address_t *address = iface_address;
    uct_cma_ep_t *ep = (uct_cma_ep_t *)base_ep;

    ep->pid = address->pid;
    ep->id_address = address->id_address;
    ep->slot = uct_base_iface(base_ep->super.iface)->id >> 32; /* spreads writers over slots */
    uct_cma_admit(address->pid, address->id);
    return UCS_OK;
}

static void uct_cma_ep_stop(uct_base_ep_t *base_ep)
{
    uct_cma_ep_t *ep = (uct_cma_ep_t *)base_ep;

    if (ep->table_view != NULL) {
        uct_segment_detach(ep->table_view);
        ep->table_view = NULL;
        ep->table = NULL;
    }
}

static unsigned uct_cma_iface_progress(uct_iface_h iface)
{
    uct_base_iface_enter(uct_base_iface(iface));
    return uct_base_iface_leave(uct_base_iface(iface), 0);
}

static ucs_status_t uct_cma_iface_get_device_address(uct_iface_h iface, uct_device_addr_t *address)
{
    memcpy(address, &((uct_cma_iface_t *)iface)->device_address, sizeof(uct_cma_device_address_t));
    return UCS_OK;
}

static ucs_status_t uct_cma_iface_get_address(uct_iface_h iface, uct_iface_addr_t *address)
{
    ((uct_cma_iface_address_t *)address)->pid = getpid();
    ((uct_cma_iface_address_t *)address)->id_address = (uintptr_t)&uct_base_iface(iface)->id;
    return UCS_OK;
}

static uct_reach_t uct_cma_iface_reach(const uct_base_iface_t *iface, const void *device_address,
                                       const void *iface_address)
{
    const uct_cma_device_address_t *own = &((const uct_cma_iface_t *)iface)->device_address;
    return memcmp(own, device_address, sizeof(*own)) == 0 ? UCT_REACH_DIRECT : UCT_REACH_NONE;
}

static void uct_cma_iface_cleanup(uct_base_iface_t *iface)
{
    explicit_bzero(&iface->id, sizeof(iface->id));
}

static const uct_driver_t uct_cma_driver = {
    .ops = {.ep_put_zcopy = uct_cma_put_zcopy,
            .ep_get_zcopy = uct_cma_get_zcopy,
            .iface_progress = uct_cma_iface_progress,
            .iface_get_device_address = uct_cma_iface_get_device_address,
            .iface_get_address = uct_cma_iface_get_address},
    .iface_cleanup = uct_cma_iface_cleanup,
    .iface_reach = uct_cma_iface_reach,
    .copies_by_cpu = true,
    .ep_size = sizeof(uct_cma_ep_t),
    .ep_claim = uct_cma_ep_claim,
    .ep_stop = uct_cma_ep_stop,
    .ep_copy = uct_cma_region_copy,
    .ep_put_revocable = uct_cma_put_revocable,
    .iface_admit = uct_cma_iface_admit,
};

static ucs_status_t uct_cma_iface_open(uct_md_h md, uct_worker_h worker,
                                       const uct_iface_params_t *params, const void *settings,
                                       uct_iface_h *iface_p)
{
    ucs_identity_t self;
    ucs_status_t status = ucs_sys_identify(&self);
    if (status != UCS_OK) {
        return status;
    }

    uct_cma_iface_t *iface = calloc(1, sizeof(*iface));
    if (iface == NULL) {
        return ucs_no_memory("an interface");
    }

    uct_base_iface_init(&iface->super, &uct_cma_driver, md, worker, params);
    iface->device_address = (uct_cma_device_address_t){self.host, self.pid_ns, self.user};

    uct_iface_attr_t *attr = &iface->super.attr;
    attr->cap.flags |= UCT_IFACE_FLAG_PUT_ZCOPY | UCT_IFACE_FLAG_GET_ZCOPY;
    attr->cap.put.max_zcopy = attr->cap.get.max_zcopy = UCT_CMA_MAX_LENGTH;
    attr->cap.put.max_iov = attr->cap.get.max_iov = UCT_CMA_MAX_IOV;
    attr->device_addr_len = sizeof(uct_cma_device_address_t);
    attr->iface_addr_len = sizeof(uct_cma_iface_address_t);
    uct_base_iface_set_costs(
        &iface->super,
        uct_costs_or(&((const uct_cma_settings_t *)settings)->costs, uct_shm_tuning().cma_costs));
    *iface_p = &iface->super.super;
    return UCS_OK;
}

static void uct_cma_md_close(uct_md_h tl_md)
{
    uct_cma_md_t *md = (uct_cma_md_t *)tl_md;

    uct_cma_admission_close(&md->admission);
    uct_cma_table_close(md);
    pthread_mutex_destroy(&md->lock);
    free(md);
}

static ucs_status_t uct_cma_md_open(uct_component_h component, const char *name,
                                    const void *settings, uct_md_h *md_p)
{
    static const uct_md_ops_t ops = {.close = uct_cma_md_close,
                                     .region_open = uct_cma_region_open,
                                     .region_close = uct_cma_region_close};

    uct_cma_md_t *md = calloc(1, sizeof(*md));
    if (md == NULL) {
        return ucs_no_memory("a memory domain");
    }
    uct_md_init(&md->super, component, &ops, UCT_MD_FLAG_REG);
    pthread_mutex_init(&md->lock, NULL);
    md->last_generation = ucs_sys_random64();
    md->admission = (uct_cma_admission_t){ucs_sys_random64(), ucs_sys_random64(), -1};
    *md_p = &md->super;
    return UCS_OK;
}

static const ucs_settings_table_t uct_cma_settings = {
    .title = "CMA transport",
    .prefix = "CMA_",
    .size = sizeof(uct_cma_settings_t),
    .fields = (const ucs_setting_t[]){UCT_COST_SETTINGS("", uct_cma_settings_t), {0}}};

static const uct_transport_t uct_cma_transport = {
    .name = "cma",
    .settings = &uct_cma_settings,
    .device_type = UCT_DEVICE_TYPE_SHM,
    .iface_open = uct_cma_iface_open,
};

struct uct_component uct_cma_component = {
    .magic = UCT_COMPONENT_MAGIC,
    .name = "cma",
    .transports = (const uct_transport_t *const[]){&uct_cma_transport, NULL},
    .md_open = uct_cma_md_open,
};

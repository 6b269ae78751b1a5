/* The rc_mlx5 transport: its settings, and how it takes over the queues that libibverbs creates. */
#include <uct/ib/mlx5/mlx5.h>

#include <ucs/debug/log.h>

#define UCT_MLX5_NAME   "rc_mlx5"
#define UCT_MLX5_PREFIX "RC_MLX5_"

/*
 * libmlx5 sizes a ring as if every WQE had the largest size, which our qp_cap makes nearly 8
 * blocks.
 */
#define UCT_MLX5_BLOCKS_PER_REQUEST 8

typedef enum {
    UCT_MLX5_MMIO_AUTO,
    UCT_MLX5_MMIO_BF_POST,
    UCT_MLX5_MMIO_BF_POST_MT,
    UCT_MLX5_MMIO_DB,
    UCT_MLX5_MMIO_DB_LOCK
} uct_mlx5_mmio_mode_t;

typedef enum {
    UCT_MLX5_COPY_AUTO,
    UCT_MLX5_COPY_GENERIC,
    UCT_MLX5_COPY_ST64B
} uct_mlx5_copy_mode_t;

typedef struct {
    uct_rc_settings_t super;
    uct_mlx5_mmio_mode_t mmio_mode;
    uct_mlx5_copy_mode_t copy_mode;
} uct_mlx5_settings_t;

static int uct_mlx5_sq_init(uct_rc_iface_t *ib_iface, uct_ib_sq_t *ib_sq, struct ibv_qp *qp)
{
    uct_mlx5_iface_t *iface = (uct_mlx5_iface_t *)ib_iface;
    uct_mlx5_sq_t *sq = (uct_mlx5_sq_t *)ib_sq;
    struct mlx5dv_qp layout = {0};

    int error = uct_mlx5_library_init_obj(&(struct mlx5dv_obj){.qp = {qp, &layout}}, MLX5DV_OBJ_QP);
    if (error != 0) {
        return error;
    }
    if (layout.sq.stride != UCT_MLX5_BLOCK || !ucs_is_pow2(layout.sq.wqe_cnt) ||
        !uct_ib_sq_init(&ib_iface->tx, ib_sq, layout.sq.wqe_cnt,
                        UCT_MLX5_MAX_WQE / UCT_MLX5_BLOCK)) {
        return ENOTSUP;
    }

    sq->ring = (uct_mlx5_ring_t){.blocks = layout.sq.buf,
                                 .mask = layout.sq.wqe_cnt * UCT_MLX5_BLOCK - 1,
                                 .qpn_bits = qp->qp_num << 8,
                                 .dbrec = &layout.dbrec[MLX5_SND_DBR]};
    return uct_mlx5_doorbell_init(&sq->doorbell, &sq->ring, &layout, &iface->doorbell_mode)
               ? 0
               : ENOMEM;
}

static void uct_mlx5_sq_cleanup(uct_ib_sq_t *sq)
{
    uct_mlx5_doorbell_cleanup(&((uct_mlx5_sq_t *)sq)->doorbell);
}

static uct_mlx5_cq_t *uct_mlx5_iface_cq(uct_rc_iface_t *ib_iface, const struct ibv_cq *cq)
{
    uct_mlx5_iface_t *iface = (uct_mlx5_iface_t *)ib_iface;
    return cq == ib_iface->send_cq ? &iface->send_cq : &iface->recv_cq;
}

static void uct_mlx5_note_event(uct_rc_iface_t *iface, struct ibv_cq *cq)
{
    uct_mlx5_iface_cq(iface, cq)->num_events++;
}

static bool uct_mlx5_arm(uct_rc_iface_t *iface, struct ibv_cq *verbs_cq, bool errors_only)
{
    uct_mlx5_cq_t *cq = uct_mlx5_iface_cq(iface, verbs_cq);

    if (uct_mlx5_cq_is_ready(cq)) {
        return false;
    }
    uct_mlx5_cq_arm(cq, errors_only);
    return true;
}

static ucs_status_t uct_mlx5_iface_choose_copy(uct_mlx5_iface_t *iface, uct_mlx5_copy_mode_t mode)
{
    const bool has_st64b = ucs_cpu_features() & UCS_CPU_LS64;

    if (mode == UCT_MLX5_COPY_ST64B && !has_st64b) {
        ucs_error("UCX_" UCT_MLX5_PREFIX "BF_COPY_MODE=st64b needs an AArch64 CPU with LS64, and "
                  "the kernel reports none: use auto or generic");
        return UCS_ERR_UNSUPPORTED;
    }
    iface->doorbell_mode.use_st64b = has_st64b && mode != UCT_MLX5_COPY_GENERIC;
    return UCS_OK;
}

/*
 * Each post flushes its write, so threads that take turns need no lock for a thread domain's
 * register. A shared register needs the device's lock, whatever mode is set.
 */
static void uct_mlx5_iface_choose_doorbell(uct_mlx5_iface_t *iface, uct_mlx5_mmio_mode_t mode)
{
    const uct_base_worker_t *worker = (uct_base_worker_t *)iface->super.super.worker;

    if (mode == UCT_MLX5_MMIO_AUTO && worker->thread_mode == UCS_THREAD_MODE_MULTI) {
        mode = UCT_MLX5_MMIO_BF_POST_MT;
    }

    iface->doorbell_mode.use_blueflame = mode != UCT_MLX5_MMIO_DB && mode != UCT_MLX5_MMIO_DB_LOCK;
    if (iface->super.thread_domain == NULL) {
        iface->doorbell_mode.lock = &iface->super.md->doorbell_lock;
    } else if (mode == UCT_MLX5_MMIO_BF_POST_MT || mode == UCT_MLX5_MMIO_DB_LOCK) {
        pthread_mutex_init(&iface->own_lock, NULL);
        iface->doorbell_mode.lock = &iface->own_lock;
    }
}

static void uct_mlx5_iface_set_limits(uct_rc_iface_t *iface)
{
    const unsigned blocks =
        ucs_min(iface->settings.tx_queue_len, (unsigned)iface->md->limits.max_qp_wr);
    uct_iface_attr_t *attr = &iface->super.attr;

    iface->qp_cap =
        (struct ibv_qp_cap){.max_send_wr = ucs_max(blocks / UCT_MLX5_BLOCKS_PER_REQUEST, 1u),
                            .max_send_sge = UCT_MLX5_MAX_RMA_IOV,
                            .max_inline_data = UCT_MLX5_MAX_AM_SHORT};
    attr->cap.am.max_short = UCT_MLX5_MAX_AM_SHORT;
    attr->cap.am.max_hdr = UCT_MLX5_MAX_AM_HEADER;
    attr->cap.am.max_zcopy = iface->settings.seg_size - UCT_MLX5_MAX_AM_HEADER;
    attr->cap.am.max_iov = UCT_MLX5_MAX_AM_IOV;
    attr->cap.put.max_short = UCT_MLX5_MAX_PUT_SHORT;
    attr->cap.put.max_iov = attr->cap.get.max_iov = UCT_MLX5_MAX_RMA_IOV;
    iface->super.max_sgl_count = uct_ib_tx_max_sgl_count(
        &iface->tx, (iface->qp_cap.max_send_wr - 1) * (UCT_MLX5_MAX_WQE / UCT_MLX5_BLOCK));
    attr->overhead = 40e-9;
    attr->priority = 30;
}

static ucs_status_t uct_mlx5_iface_init(uct_rc_iface_t *ib, const uct_rc_settings_t *ib_settings)
{
    const uct_mlx5_settings_t *settings = (const uct_mlx5_settings_t *)ib_settings;
    uct_mlx5_iface_t *iface = (uct_mlx5_iface_t *)ib;

    int error = uct_mlx5_cq_init(&iface->send_cq, ib->send_cq);
    error = error ?: uct_mlx5_cq_init(&iface->recv_cq, ib->recv_cq);
    error =
        error ?: uct_mlx5_srq_init(&iface->srq, ib->srq, ib->receive_buffers, ib->buffer_stride);
    if (error != 0) {
        errno = error;
        return uct_ib_md_error(ib->md, "access the rings of its queues");
    }

    ucs_status_t status = uct_mlx5_iface_choose_copy(iface, settings->copy_mode);
    if (status != UCS_OK) {
        return status;
    }

    uct_mlx5_add_send_ops(&ib->super);
    uct_mlx5_iface_choose_doorbell(iface, settings->mmio_mode);
    uct_mlx5_iface_set_limits(ib);
    return UCS_OK;
}

static const uct_rc_datapath_t uct_mlx5_datapath = {
    .prefix = UCT_MLX5_PREFIX,
    .iface_size = sizeof(uct_mlx5_iface_t),
    .has_strong_order = true,
    .iface_init = uct_mlx5_iface_init,
    .progress = uct_mlx5_iface_progress,
    .sq_size = sizeof(uct_mlx5_sq_t),
    .sq_init = uct_mlx5_sq_init,
    .sq_cleanup = uct_mlx5_sq_cleanup,
    .post_nop = uct_mlx5_post_nop,
    .poll_sends = uct_mlx5_poll_sends,
    .poll_receives = uct_mlx5_poll_receives,
    .spill_receives = uct_mlx5_spill_receives,
    .note_event = uct_mlx5_note_event,
    .arm = uct_mlx5_arm,
};

static bool uct_mlx5_supports(uct_md_h md)
{
    return uct_mlx5_library_supports(((uct_ib_md_t *)md)->context->device);
}

static ucs_status_t uct_mlx5_iface_open(uct_md_h md, uct_worker_h worker,
                                        const uct_iface_params_t *params, const void *settings,
                                        uct_iface_h *iface_p)
{
    if (!uct_mlx5_supports(md)) {
        ucs_error("%s is not an mlx5 device", ((uct_ib_md_t *)md)->name);
        return UCS_ERR_NO_DEVICE;
    }
    return uct_rc_iface_open(&uct_mlx5_datapath, md, worker, params, settings, iface_p);
}

static ucs_status_t uct_mlx5_list_devices(uct_md_h md, uct_tl_resource_desc_t **list,
                                          unsigned *count)
{
    return uct_mlx5_supports(md) ? uct_ib_port_list((uct_ib_md_t *)md, UCT_MLX5_NAME, list, count)
                                 : UCS_OK;
}

static const ucs_settings_table_t uct_mlx5_settings = {
    .title = "RC transport on mlx5",
    .prefix = UCT_MLX5_PREFIX,
    .fallbacks = {"RC_", "MLX5_", "IB_"},
    .size = sizeof(uct_mlx5_settings_t),
    .fields = (const ucs_setting_t[]){
        UCT_RC_SETTINGS,
        {"MMIO_MODE", "auto",
         "How sends reach the device: bf_post writes each whole (BlueFlame) where it can, and db\n"
         "rings a doorbell; bf_post_mt and db_lock do so under a lock. auto is bf_post, or\n"
         "bf_post_mt on a worker for many threads at once. A register that other threads may\n"
         "have is locked in any mode.",
         UCS_SETTING_ENUM, offsetof(uct_mlx5_settings_t, mmio_mode),
         (const char *const[]){"auto", "bf_post", "bf_post_mt", "db", "db_lock", NULL}},
        {"BF_COPY_MODE", "auto",
         "How BlueFlame writes each 64 bytes: generic with the CPU's widest plain stores, and\n"
         "st64b with one AArch64 ST64B. auto is st64b where the CPU has it, else generic.",
         UCS_SETTING_ENUM, offsetof(uct_mlx5_settings_t, copy_mode),
         (const char *const[]){"auto", "generic", "st64b", NULL}},
        {0}}};

const uct_transport_t uct_mlx5_transport = {
    .name = UCT_MLX5_NAME,
    .settings = &uct_mlx5_settings,
    .list_devices = uct_mlx5_list_devices,
    .device_type = UCT_DEVICE_TYPE_NET,
    .iface_open = uct_mlx5_iface_open,
};

/* The rc_verbs transport: its settings, its devices, and how it finds their limits. */
#include <uct/ib/verbs/verbs.h>

#include <ucs/debug/log.h>

#include <errno.h>

#define UCT_VERBS_NAME   "rc_verbs"
#define UCT_VERBS_PREFIX "RC_VERBS_"

#define UCT_VERBS_MAX_AM_HEADER 128
#define UCT_VERBS_VENDOR_RXE    0xffffff

typedef struct {
    uct_rc_settings_t super;
    size_t max_inline;
} uct_verbs_settings_t;

static int uct_verbs_sq_init(uct_rc_iface_t *iface, uct_ib_sq_t *ib_sq, struct ibv_qp *qp)
{
    uct_verbs_sq_t *sq = (uct_verbs_sq_t *)ib_sq;

    sq->qp = qp;
    sq->doorbell_lock = iface->thread_domain == NULL ? &iface->md->doorbell_lock : NULL;
    return uct_ib_sq_init(&iface->tx, ib_sq, iface->qp_cap.max_send_wr, 1) ? 0 : ENOTSUP;
}

/*
 * Finds the inline limit by creating a QP, since no query reports it. Some devices refuse a QP that
 * asks for too much, and others grant less than was asked.
 */
static ucs_status_t uct_verbs_iface_try_qp(uct_rc_iface_t *iface)
{
    for (struct ibv_qp_cap *cap = &iface->qp_cap;; cap->max_inline_data /= 2) {
        struct ibv_qp_init_attr init = {.send_cq = iface->send_cq,
                                        .recv_cq = iface->recv_cq,
                                        .srq = iface->srq,
                                        .cap = *cap,
                                        .qp_type = IBV_QPT_RC};
        struct ibv_qp *qp = uct_ib_make_queue(ibv_create_qp(iface->qp_domain, &init));

        if (qp != NULL) {
            cap->max_inline_data = ucs_min(cap->max_inline_data, init.cap.max_inline_data);
            ibv_destroy_qp(qp);
            return UCS_OK;
        }
        if (cap->max_inline_data == 0) {
            return uct_ib_md_error(iface->md, "create a queue pair");
        }
    }
}

static void uct_verbs_iface_set_limits(uct_rc_iface_t *iface)
{
    const struct ibv_qp_cap *cap = &iface->qp_cap;
    uct_iface_attr_t *attr = &iface->super.attr;

    if (cap->max_inline_data >= sizeof(uint64_t)) {
        attr->cap.am.max_short = attr->cap.put.max_short = cap->max_inline_data;
    } else {
        attr->cap.flags &= ~(UCT_IFACE_FLAG_AM_SHORT | UCT_IFACE_FLAG_PUT_SHORT);
    }
    attr->cap.am.max_hdr = UCT_VERBS_MAX_AM_HEADER;
    attr->cap.am.max_zcopy = iface->settings.seg_size - UCT_VERBS_MAX_AM_HEADER;
    attr->cap.am.max_iov = cap->max_send_sge - 1; /* the header takes one SGE */
    attr->cap.put.max_iov = attr->cap.get.max_iov = cap->max_send_sge;
    iface->super.max_sgl_count = uct_ib_tx_max_sgl_count(&iface->tx, cap->max_send_wr - 1);

    /* These are a little worse than rc_mlx5's, so that it is preferred where both work. */
    attr->overhead = 60e-9;
    attr->priority = 20;
}

static ucs_status_t uct_verbs_iface_init(uct_rc_iface_t *iface, const uct_rc_settings_t *settings)
{
    const size_t max_inline = ((const uct_verbs_settings_t *)settings)->max_inline;
    const struct ibv_device_attr *limits = &iface->md->limits;
    const int pieces = ucs_min(limits->max_sge, limits->max_sge_rd ?: INT_MAX);
    const int requests = ucs_max((int)settings->tx_queue_len, UCT_IB_MIN_CAPACITY + 1);
    const size_t most_inline = ucs_min(settings->seg_size, (size_t)UCT_VERBS_MAX_INLINE);

    /* Soft-RoCE takes 7 retries to mean for ever, and would never give up a dead peer. */
    if (limits->vendor_id == UCT_VERBS_VENDOR_RXE) {
        iface->settings.retry_count = ucs_min(iface->settings.retry_count, 6u);
    }
    iface->qp_cap = (struct ibv_qp_cap){.max_send_wr = ucs_min(requests, limits->max_qp_wr),
                                        .max_send_sge = ucs_min(pieces, UCT_VERBS_MAX_PIECES),
                                        .max_inline_data = ucs_min(max_inline, most_inline)};
    ucs_status_t status = uct_verbs_iface_try_qp(iface);
    if (status != UCS_OK) {
        return status;
    }
    uct_verbs_iface_set_limits(iface);
    uct_verbs_add_send_ops(&iface->super);
    return uct_verbs_fill_receives(iface);
}

static const uct_rc_datapath_t uct_verbs_datapath = {
    .prefix = UCT_VERBS_PREFIX,
    .iface_size = sizeof(uct_verbs_iface_t),
    .iface_init = uct_verbs_iface_init,
    .progress = uct_verbs_iface_progress,
    .sq_size = sizeof(uct_verbs_sq_t),
    .sq_init = uct_verbs_sq_init,
    .post_nop = uct_verbs_post_nop,
    .poll_sends = uct_verbs_poll_sends,
    .poll_receives = uct_verbs_poll_receives,
    .spill_receives = uct_verbs_spill_receives,
    .arm = uct_verbs_arm,
};

static ucs_status_t uct_verbs_iface_open(uct_md_h md, uct_worker_h worker,
                                         const uct_iface_params_t *params, const void *settings,
                                         uct_iface_h *iface_p)
{
    if (!uct_ib_md_has_rc((uct_ib_md_t *)md)) {
        ucs_error("%s lacks RC, UD, gets or shared receive queues", ((uct_ib_md_t *)md)->name);
        return UCS_ERR_NO_DEVICE;
    }
    return uct_rc_iface_open(&uct_verbs_datapath, md, worker, params, settings, iface_p);
}

static ucs_status_t uct_verbs_list_devices(uct_md_h tl_md, uct_tl_resource_desc_t **list,
                                           unsigned *count)
{
    uct_ib_md_t *md = (uct_ib_md_t *)tl_md;

    return uct_ib_md_has_rc(md) ? uct_ib_port_list(md, UCT_VERBS_NAME, list, count) : UCS_OK;
}

static const ucs_settings_table_t uct_verbs_settings = {
    .title = "RC transport through verbs",
    .prefix = UCT_VERBS_PREFIX,
    .fallbacks = {"RC_", "IB_"},
    .size = sizeof(uct_verbs_settings_t),
    .fields = (const ucs_setting_t[]){
        UCT_RC_SETTINGS,
        {"TX_MAX_INLINE", "128",
         "The longest short send, up to 512 bytes. It is lowered to what the device takes.",
         UCS_SETTING_SIZE, offsetof(uct_verbs_settings_t, max_inline), NULL},
        {0}}};

const uct_transport_t uct_verbs_transport = {
    .name = UCT_VERBS_NAME,
    .settings = &uct_verbs_settings,
    .list_devices = uct_verbs_list_devices,
    .device_type = UCT_DEVICE_TYPE_NET,
    .is_fallback = true,
    .iface_open = uct_verbs_iface_open,
};

/* A connection's QP and states, and the errors and device events that end it. See conn.h. */
#include <uct/ib/rc/iface.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/timerfd.h>

uct_rc_conn_t *uct_rc_conn_by_key(uct_rc_iface_t *iface, uint64_t peer_id, uint64_t key)
{
    ucs_hash_node_t *node = ucs_hash_find(&iface->conns.by_key, peer_id, key);
    return node == NULL ? NULL : ucs_container_of(node, uct_rc_conn_t, key_node);
}

uct_rc_conn_t *uct_rc_conn_by_qpn(uct_rc_iface_t *iface, uint32_t qpn)
{
    ucs_hash_node_t *node = ucs_hash_find(&iface->conns.by_qpn, qpn, 0);
    return node == NULL ? NULL : ucs_container_of(node, uct_rc_conn_t, qpn_node);
}

void uct_rc_conn_drop_key(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    if (conn->has_key) {
        conn->has_key = false;
        ucs_hash_remove(&iface->conns.by_key, &conn->key_node);
    }
}

void uct_rc_conns_set_alarm(uct_rc_conns_t *conns, ucs_time_t time)
{
    const struct itimerspec alarm = {
        .it_value = {time / UCS_NSEC_PER_SEC, time % UCS_NSEC_PER_SEC}};

    conns->alarm_time = time;
    timerfd_settime(conns->timer_fd, TFD_TIMER_ABSTIME, &alarm, NULL);
}

void uct_rc_conns_start_ticking(uct_rc_conns_t *conns)
{
    if (!conns->is_ticking) {
        conns->is_ticking = true;
        uct_rc_conns_set_alarm(conns, ucs_time_now_ns() + UCT_RC_TICK_NS);
    }
}

void uct_rc_conn_wait(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    uct_rc_conns_t *conns = &iface->conns;

    conn->since = ucs_time_now_ns();
    conn->next_time = conn->since + 2 * UCT_RC_TICK_NS;
    ucs_list_del(&conn->link);
    ucs_list_add_tail(&conns->waiting, &conn->link);
    uct_rc_conns_start_ticking(conns);
}

void uct_rc_conn_notify(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    conn->event_number = ++iface->conns.last_event_number;
    ucs_list_del(&conn->link);
    ucs_list_add_tail(&iface->conns.events, &conn->link);
    uct_rc_iface_wake(iface);
}

static void uct_rc_conn_enter(uct_rc_iface_t *iface, uct_rc_conn_t *conn, uct_rc_conn_state_t state)
{
    conn->state = state;
    if (state >= UCT_RC_CONN_DRAINING) {
        uct_rc_conn_drop_key(iface, conn);
    }
    if (state == UCT_RC_CONN_READY || state == UCT_RC_CONN_ENDED || state == UCT_RC_CONN_FLUSHED) {
        uct_rc_conn_notify(iface, conn);
    } else {
        uct_rc_conn_wait(iface, conn);
    }
}

void uct_rc_conn_advance(uct_rc_iface_t *iface, uct_rc_conn_t *conn, uct_rc_conn_state_t state)
{
    if (conn->state < state) {
        uct_rc_conn_enter(iface, conn, state);
    }
}

static int uct_rc_conn_create_qp(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    struct ibv_qp_init_attr init = {.qp_context = conn,
                                    .send_cq = iface->send_cq,
                                    .recv_cq = iface->recv_cq,
                                    .srq = iface->srq,
                                    .cap = iface->qp_cap,
                                    .qp_type = IBV_QPT_RC};
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = iface->port.pkey_index,
        .port_num = iface->port.number,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                           (uct_ib_md_has_atomics(iface->md) ? IBV_ACCESS_REMOTE_ATOMIC : 0)};

    conn->qp = uct_ib_make_queue(ibv_create_qp(iface->qp_domain, &init));
    if (conn->qp == NULL) {
        return errno ?: EIO;
    }

    int error = ibv_modify_qp(conn->qp, &attr,
                              IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    error = error ?: iface->datapath->sq_init(iface, &conn->sq, conn->qp);
    if (error != 0) {
        ibv_destroy_qp(conn->qp);
    }
    return error;
}

uct_rc_conn_t *uct_rc_conn_create(uct_rc_iface_t *iface, const uct_rc_address_t *peer, uint64_t key)
{
    uct_rc_conn_t *conn = calloc(1, offsetof(uct_rc_conn_t, sq) + iface->datapath->sq_size);
    if (conn == NULL) {
        return NULL;
    }

    const bool has_policy = uct_ib_port_prefer_local_memory(&iface->port);
    int error = uct_rc_conn_create_qp(iface, conn);
    uct_ib_restore_memory_policy(has_policy);
    if (error != 0) {
        free(conn);
        errno = error;
        return NULL;
    }

    conn->own = (uct_rc_qp_id_t){.qpn = conn->qp->qp_num, .psn = ucs_sys_random64() & 0xffffff};
    conn->key = key;
    conn->peer = *peer;
    conn->peer_name = uct_ib_address_text(&peer->device);
    conn->has_key = true;
    ucs_hash_add(&iface->conns.by_key, &conn->key_node, peer->iface.id, key);
    ucs_hash_add(&iface->conns.by_qpn, &conn->qpn_node, conn->own.qpn, 0);
    ucs_list_add_tail(&iface->conns.all, &conn->all_link);
    ucs_list_head_init(&conn->link);
    uct_rc_conn_enter(iface, conn, UCT_RC_CONN_CONNECTING);
    return conn;
}

void uct_rc_conn_destroy(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    pthread_mutex_lock(&iface->conns.lock);
    conn->state = UCT_RC_CONN_FLUSHED;
    uct_rc_conn_drop_key(iface, conn);
    ucs_hash_remove(&iface->conns.by_qpn, &conn->qpn_node);
    ucs_list_del(&conn->all_link);
    ucs_list_del(&conn->link);
    pthread_mutex_unlock(&iface->conns.lock);

    if (iface->datapath->sq_cleanup != NULL) {
        iface->datapath->sq_cleanup(&conn->sq);
    }
    errno = ibv_destroy_qp(conn->qp);
    if (errno != 0) {
        uct_ib_md_error(iface->md, "destroy a queue pair");
    }
    free(conn);
}

void uct_rc_conn_reset(uct_rc_conn_t *conn)
{
    ibv_modify_qp(conn->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RESET}, IBV_QP_STATE);
}

bool uct_rc_conn_revoke_access(uct_rc_conn_t *conn)
{
    return ibv_modify_qp(conn->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS},
                         IBV_QP_STATE | IBV_QP_ACCESS_FLAGS) == 0;
}

bool uct_rc_conn_connect(uct_rc_iface_t *iface, uct_rc_conn_t *conn, uct_rc_qp_id_t remote,
                         enum ibv_mtu mtu, uint8_t read_depth)
{
    const uct_rc_settings_t *settings = &iface->settings;

    /* Each side takes the minimum, so both get the same MTU and read depth. */
    conn->remote = remote;
    conn->read_depth = ucs_min(read_depth, iface->read_depth);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR,
                               .ah_attr =
                                   uct_ib_port_address_vector(&iface->port, &conn->peer.device),
                               .path_mtu = ucs_min(mtu, iface->port.mtu),
                               .dest_qp_num = remote.qpn,
                               .rq_psn = remote.psn,
                               .max_dest_rd_atomic = conn->read_depth,
                               .min_rnr_timer = uct_rc_rnr_timeout_code(settings->rnr_timeout),
                               .sq_psn = conn->own.psn,
                               .max_rd_atomic = conn->read_depth,
                               .timeout = uct_rc_timeout_code(settings, iface->super.keepalive_ns),
                               .retry_cnt = settings->retry_count,
                               .rnr_retry = settings->rnr_retry_count};

    int error = ibv_modify_qp(conn->qp, &attr,
                              IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                  IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (error == 0) {
        attr.qp_state = IBV_QPS_RTS;
        error = ibv_modify_qp(conn->qp, &attr,
                              IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC |
                                  IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);
    }
    if (error != 0) {
        uct_rc_conn_end(iface, conn, UCS_ERR_UNREACHABLE, "cannot connect the queue pair: %s",
                        strerror(error));
        return false;
    }
    uct_rc_conn_advance(iface, conn, UCT_RC_CONN_ANSWERED);
    return true;
}

void uct_rc_conn_flush(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};
    bool was_connected = conn->remote.qpn != 0;
    bool must_wait =
        was_connected && ibv_modify_qp(conn->qp, &attr, IBV_QP_STATE) == 0 && !conn->has_last_wqe;

    uct_rc_conn_advance(iface, conn, must_wait ? UCT_RC_CONN_FLUSHING : UCT_RC_CONN_FLUSHED);
}

void uct_rc_conn_end(uct_rc_iface_t *iface, uct_rc_conn_t *conn, ucs_status_t status,
                     const char *format, ...)
{
    if (conn->state < UCT_RC_CONN_ENDED) {
        va_list args;
        va_start(args, format);
        vsnprintf(conn->reason.text, sizeof(conn->reason.text), format, args);
        va_end(args);
        conn->status = status;
        uct_rc_conn_enter(iface, conn, UCT_RC_CONN_ENDED);
    }
}

static const char *uct_rc_cause_text(enum ibv_wc_status cause, ucs_status_t *status)
{
    static const struct {
        ucs_status_t status;
        const char *text;
    } causes[] = {
        [IBV_WC_LOC_LEN_ERR] = {UCS_ERR_IO_ERROR, "the data is too long"},
        [IBV_WC_LOC_QP_OP_ERR] = {UCS_ERR_IO_ERROR, "the device found the request malformed"},
        [IBV_WC_LOC_PROT_ERR] = {UCS_ERR_INVALID_ADDR,
                                 "the local buffer is not registered for this use"},
        [IBV_WC_WR_FLUSH_ERR] = {UCS_ERR_CONNECTION_RESET, "the queue pair was in the error state"},
        [IBV_WC_REM_INV_REQ_ERR] = {UCS_ERR_IO_ERROR,
                                    "the peer's device found the request misaligned or too long"},
        [IBV_WC_REM_ACCESS_ERR] = {UCS_ERR_INVALID_ADDR,
                                   "the remote key does not allow this access to that address"},
        [IBV_WC_REM_OP_ERR] = {UCS_ERR_IO_ERROR, "the peer's device could not execute it"},
        [IBV_WC_RETRY_EXC_ERR] = {UCS_ERR_CONNECTION_RESET,
                                  "no answer: the peer has gone, or the link to it is down"},
        [IBV_WC_RNR_RETRY_EXC_ERR] = {UCS_ERR_ENDPOINT_TIMEOUT,
                                      "the peer had no free receive buffer for too long"},
    };
    bool is_known = cause < ucs_array_size(causes) && causes[cause].text != NULL;

    *status = is_known ? causes[cause].status : UCS_ERR_IO_ERROR;
    return is_known ? causes[cause].text : ibv_wc_status_str(cause);
}

void uct_rc_conn_fail(uct_rc_iface_t *iface, uct_rc_conn_t *conn, const char *what,
                      enum ibv_wc_status cause, unsigned vendor_code)
{
    ucs_status_t status;
    const char *text = uct_rc_cause_text(cause, &status);

    pthread_mutex_lock(&iface->conns.lock);
    /*
     * A goodbye or a device event may have ended the connection first. Those are only consequences
     * of this failure, so its more specific cause replaces theirs.
     */
    if (conn->state < UCT_RC_CONN_ENDED ||
        (conn->state == UCT_RC_CONN_ENDED && status != UCS_ERR_CONNECTION_RESET)) {
        snprintf(conn->reason.text, sizeof(conn->reason.text), "%s failed: %s (vendor code 0x%x)",
                 what, text, vendor_code);
        conn->status = status;
        uct_rc_conn_advance(iface, conn, UCT_RC_CONN_ENDED);
    }
    pthread_mutex_unlock(&iface->conns.lock);
}

static void uct_rc_conn_on_event(uct_rc_iface_t *iface, uct_rc_conn_t *conn,
                                 enum ibv_event_type type)
{
    if (type == IBV_EVENT_QP_LAST_WQE_REACHED) {
        conn->has_last_wqe = true;
        if (conn->state == UCT_RC_CONN_FLUSHING) {
            uct_rc_conn_advance(iface, conn, UCT_RC_CONN_FLUSHED);
        }
    } else if (type == IBV_EVENT_QP_FATAL) {
        uct_rc_conn_end(iface, conn, UCS_ERR_IO_ERROR,
                        "the device reported a fatal error on the queue pair");
    } else {
        uct_rc_conn_end(iface, conn, UCS_ERR_CONNECTION_RESET,
                        "the peer made a request that the device refused");
    }
}

static void uct_rc_conns_end_all(uct_rc_iface_t *iface, ucs_status_t status, const char *cause)
{
    uct_rc_conn_t *conn;

    ucs_list_for_each (conn, &iface->conns.all, all_link) {
        uct_rc_conn_end(iface, conn, status, "%s", cause);
    }
}

/*
 * Ends the connections at once: otherwise a busy QP would wait for its timeout, and an idle one
 * would notice nothing.
 */
static void uct_rc_conns_on_port_event(uct_rc_iface_t *iface, enum ibv_event_type type)
{
    if (type == IBV_EVENT_PORT_ERR) {
        iface->conns.outage = "the local port is down: check its cable and the switch";
        uct_rc_conns_end_all(iface, UCS_ERR_UNREACHABLE, iface->conns.outage);
        return;
    }
    if (type == IBV_EVENT_PORT_ACTIVE) {
        iface->conns.outage = NULL;
    }
    if (uct_ib_port_renew_lid(&iface->port, iface->md)) {
        uct_rc_conns_end_all(iface, UCS_ERR_UNREACHABLE, "the local port has been given a new LID");
    }
}

void uct_rc_conns_on_event(uct_ib_event_handler_t *handler, const struct ibv_async_event *event)
{
    uct_rc_iface_t *iface = ucs_container_of(handler, uct_rc_iface_t, conns.handler);
    const enum ibv_event_type type = event->event_type;

    pthread_mutex_lock(&iface->conns.lock);
    if (type == IBV_EVENT_QP_LAST_WQE_REACHED || type == IBV_EVENT_QP_FATAL ||
        type == IBV_EVENT_QP_REQ_ERR || type == IBV_EVENT_QP_ACCESS_ERR) {
        if (event->element.qp->srq == iface->srq) {
            uct_rc_conn_on_event(iface, event->element.qp->qp_context, type);
        }
    } else if (iface->conns.is_broken) {
        ucs_debug("%s: %s", iface->port.name, ibv_event_type_str(type));
    } else if (type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_PORT_ACTIVE ||
               type == IBV_EVENT_LID_CHANGE) {
        if (event->element.port_num == iface->port.number) {
            uct_rc_conns_on_port_event(iface, type);
        }
    } else if (type == IBV_EVENT_DEVICE_FATAL ||
               (type == IBV_EVENT_SRQ_ERR && event->element.srq == iface->srq) ||
               (type == IBV_EVENT_CQ_ERR && event->element.cq->cq_context == iface)) {
        ucs_error("%s has failed (%s): see the kernel's log", iface->port.name,
                  ibv_event_type_str(type));
        iface->conns.is_broken = true;
        iface->conns.outage = "the local device has failed";
        uct_rc_conns_end_all(iface, UCS_ERR_IO_ERROR, iface->conns.outage);
    }
    pthread_mutex_unlock(&iface->conns.lock);
}

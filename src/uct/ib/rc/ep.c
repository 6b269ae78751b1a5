/*
 * Pairs endpoints with connections, on the worker's thread. The worker takes the interface's lock
 * to connect and to close, but never in an ordinary send or receive.
 */
#include <uct/ib/rc/iface.h>

#include <errno.h>

static void uct_rc_ep_attach(uct_rc_ep_t *ep, uct_rc_conn_t *conn)
{
    ep->conn = conn;
    conn->ep = ep;
    conn->is_adopted = true;
}

/* Fails an endpoint whose connection has reached ENDED, with the connection's status and reason. */
static void uct_rc_ep_report_end(uct_rc_ep_t *ep)
{
    const uct_rc_conn_t *conn = ep->conn;

    uct_base_ep_fail(&ep->super, conn->status, "%s: connection to %s: %s",
                     uct_rc_ep_iface(ep)->port.name, conn->peer_name.text, conn->reason.text);
}

/* Finds or makes the endpoint of a connection that the peer opened. */
static void uct_rc_iface_adopt(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    const uint64_t peer_id = conn->peer.iface.id;
    uct_rc_ep_t *ep = (uct_rc_ep_t *)uct_base_ep_find(&iface->super, peer_id, conn->key);

    /*
     * The peer reuses the key, so the previous connection with that key has ended. Its messages
     * have been delivered already.
     */
    if (ep != NULL && ep->conn != NULL) {
        uct_rc_ep_report_end(ep);
    }

    conn->is_adopted = true;
    ep = iface->conns.is_closing
             ? NULL
             : (uct_rc_ep_t *)uct_base_ep_get(&iface->super, peer_id, conn->key);
    if (ep != NULL) {
        uct_rc_ep_attach(ep, conn);
    } else {
        uct_rc_iface_release_conn(iface, conn);
    }
}

void uct_rc_iface_open_conn(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    if (conn->is_open) {
        return;
    }

    conn->is_open = true;
    conn->had_completion = true;
    ucs_hash_add(&iface->open, &conn->open_node, conn->own.qpn, 0);
    ucs_list_add_tail(&iface->open_list, &conn->open_link);
    uct_ib_sq_allow_reads(&conn->sq, conn->read_depth);
    if (!conn->is_adopted) {
        uct_rc_iface_adopt(iface, conn);
    }
    if (conn->ep != NULL) {
        conn->ep->sq = &conn->sq;
    }
}

/* A message from the peer proves that its QP is ready. */
uct_rc_conn_t *uct_rc_iface_open_by_qpn(uct_rc_iface_t *iface, uint32_t qpn)
{
    pthread_mutex_lock(&iface->conns.lock);
    uct_rc_conn_t *conn = uct_rc_conn_by_qpn(iface, qpn);
    if (conn != NULL && conn->state == UCT_RC_CONN_CONNECTING) {
        conn = NULL;
    } else if (conn != NULL) {
        uct_rc_conn_advance(iface, conn, UCT_RC_CONN_READY);
    }
    pthread_mutex_unlock(&iface->conns.lock);

    if (conn != NULL) {
        uct_rc_iface_open_conn(iface, conn);
    }
    return conn;
}

uct_rc_conn_t *uct_rc_iface_look_up(uct_rc_iface_t *iface, uint32_t qpn)
{
    ucs_hash_node_t *node = ucs_hash_find(&iface->open, qpn, 0);

    if (ucs_unlikely(node == NULL)) {
        return NULL;
    }
    iface->last_qpn = qpn;
    iface->last_conn = ucs_container_of(node, uct_rc_conn_t, open_node);
    iface->last_conn->had_completion = true;
    return iface->last_conn;
}

ucs_status_t uct_rc_ep_claim(uct_base_ep_t *base_ep, const void *device_address,
                             const void *iface_address)
{
    uct_rc_ep_t *ep = (uct_rc_ep_t *)base_ep;

    ep->peer.iface = *(const uct_rc_iface_address_t *)iface_address;
    uct_ib_port_reach(&uct_rc_ep_iface(ep)->port, device_address, &ep->peer.device);
    return UCS_OK;
}

uct_rc_conn_t *uct_rc_ep_find_incoming(uct_rc_iface_t *iface, const uct_rc_ep_t *ep)
{
    const uint64_t peer_id = uct_base_ep_peer_id(&ep->super), key = uct_base_ep_key(&ep->super);
    uct_rc_conn_t *conn;

    /* An ENDED connection is no longer in by_key, but may still have messages to deliver. */
    ucs_list_for_each (conn, &iface->conns.events, link) {
        if (!conn->is_adopted && conn->peer.iface.id == peer_id && conn->key == key) {
            return conn;
        }
    }

    conn = uct_rc_conn_by_key(iface, peer_id, key);
    if (conn != NULL && conn->is_adopted) {
        uct_rc_conn_drop_key(iface, conn); /* its old endpoint has yet to be stopped */
        return NULL;
    }
    return conn;
}

ucs_status_t uct_rc_ep_connect(uct_rc_ep_t *ep)
{
    uct_rc_iface_t *iface = uct_rc_ep_iface(ep);

    pthread_mutex_lock(&iface->conns.lock);
    uct_rc_conn_t *conn = uct_rc_ep_find_incoming(iface, ep);
    if (conn == NULL) {
        conn = uct_rc_conn_create(iface, &ep->peer, uct_base_ep_key(&ep->super));
        if (conn == NULL) {
            int error = errno;
            pthread_mutex_unlock(&iface->conns.lock);
            return uct_base_ep_fail(
                &ep->super, error == ENOMEM ? UCS_ERR_NO_MEMORY : UCS_ERR_IO_ERROR,
                "%s: cannot create a queue pair for %s: %s", iface->port.name,
                uct_ib_address_text(&ep->peer.device).text, uct_ib_error_text(error).text);
        }
        uct_rc_handshake_begin(iface, conn);
    }
    bool is_ready = conn->state == UCT_RC_CONN_READY;
    pthread_mutex_unlock(&iface->conns.lock);

    uct_rc_ep_attach(ep, conn);
    if (is_ready) {
        uct_rc_iface_open_conn(iface, conn);
    }
    return UCS_OK;
}

void uct_rc_iface_handle_ended(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    if (!conn->is_adopted) {
        uct_rc_ep_t *ep =
            (uct_rc_ep_t *)uct_base_ep_find(&iface->super, conn->peer.iface.id, conn->key);
        conn->is_adopted = true;
        if (ep != NULL && ep->conn == NULL) {
            uct_rc_ep_attach(ep, conn);
        }
    }

    if (conn->ep == NULL) {
        uct_rc_iface_release_conn(iface, conn);
    } else if (conn->peer_has_left && !conn->was_end_deferred &&
               !ucs_list_is_empty(&conn->sq.ops)) {
        conn->was_end_deferred = true;
        pthread_mutex_lock(&iface->conns.lock);
        uct_rc_conn_wait(iface, conn);
        pthread_mutex_unlock(&iface->conns.lock);
    } else {
        uct_rc_ep_report_end(conn->ep);
    }
}

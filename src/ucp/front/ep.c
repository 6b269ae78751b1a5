/* The public calls that create and close an endpoint. */
#include <ucp/front/front.h>

#include <ucp/connect/connect.h>
#include <ucp/rma/rma.h>
#include <ucp/stream/stream.h>

#include <ucs/debug/log.h>

/* As in UCX, the handler's argument and the user data are one value, and the user data wins. */
void ucp_ep_set_user_fields(ucp_ep_h ep, const ucp_ep_params_t *params)
{
    ep->handler = UCP_PARAM(params, UCP_EP_PARAM_FIELD_ERR_HANDLER, err_handler, ep->handler);
    ep->handler.arg = UCP_PARAM(params, UCP_EP_PARAM_FIELD_USER_DATA, user_data, ep->handler.arg);
}

static void ucp_ep_set_up(ucp_ep_h ep, const ucp_ep_params_t *params)
{
    ucp_err_handling_mode_t mode = UCP_PARAM(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, err_mode,
                                             UCP_ERR_HANDLING_MODE_NONE);
    bool handles_errors = ucp_connect_sockaddrs(ep) != NULL || mode != UCP_ERR_HANDLING_MODE_NONE;

    ucp_ep_give_to_user(ep, UCP_PARAM(params, UCP_EP_PARAM_FIELD_NAME, name, NULL), handles_errors);
    ucp_ep_set_user_fields(ep, params);
    ucp_channel_select(ep, mode == UCP_ERR_HANDLING_MODE_FAILOVER);
    ucp_stream_note_readable(ep);

    /* An error handler can learn that the peer has gone only through a connection. */
    if (handles_errors && ep->handler.cb != NULL) {
        ucp_channel_connect(ep);
    }
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p)
{
    ucs_status_t status = UCS_ERR_CANCELED;
    ucp_ep_h ep;

    if (worker->is_inherited) {
        return ucp_inherit_refuse(worker);
    }

    ucp_worker_lock(worker);
    if (worker->is_dying) {
        ucs_error("cannot make an endpoint: worker %s is being destroyed", worker->name);
    } else if ((status = ucp_connect_create(worker, params, &ep)) == UCS_OK) {
        *ep_p = ep;
        ucp_ep_set_up(ep, params);
    }
    ucp_worker_unlock(worker);
    return status;
}

static void ucp_ep_start_close(ucp_ep_h ep, ucp_request_t *request, bool by_force)
{
    ep->holder = UCP_EP_CLOSED;
    ep->handler.cb = NULL;
    ucp_connect_close(ep, by_force);
    ucp_stream_discard(ep);

    bool must_await_abort = ep->state == UCP_EP_FAILED && ep->requests > 0 && request != NULL;
    if (!by_force) {
        ucp_flush_start(ep, request, false);
    }
    if (must_await_abort) {
        ucp_connect_await_abort(ep, request);
    }

    /* This comes last, since a callback may call progress, which must not find the ep idle. */
    ucp_stream_abort(ep, UCS_ERR_CANCELED);

    /* Programs count on a forced close being immediate. Only inside progress must it wait. */
    if (by_force && ep->state == UCP_EP_FAILED && !ep->worker->in_progress) {
        ep->worker->in_progress = true;
        ucp_ep_abort(ep);
        ep->worker->in_progress = false;
    }
}

ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    ucp_worker_h worker = ep->worker;

    ucp_worker_lock(worker);
    if (ep->holder >= UCP_EP_CLOSED) {
        ucs_error("endpoint %s is closed already", ep->name);
        return ucp_worker_leave(worker, UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED));
    }
    ucp_request_t *request = ucp_request_get(worker, UCP_REQUEST_FLUSH, param);

    /* The program forgets the endpoint even after an error, so with no request, use force. */
    ep->refs++; /* callbacks may run, and call progress */
    ucp_ep_start_close(ep, request,
                       request == NULL || (ucp_param_flags(param) & UCP_EP_CLOSE_FLAG_FORCE));
    ucs_status_ptr_t result =
        request != NULL ? ucp_request_return(request, param) : UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_ep_drop_count(ep, &ep->refs);

    /* The program may never call progress again, so an idle endpoint finishes closing now. */
    if (!worker->in_progress && ep->requests == 0) {
        worker->in_progress = true;
        ucp_ep_attend(ep);
        worker->in_progress = false;
    }
    return ucp_worker_leave(worker, result);
}

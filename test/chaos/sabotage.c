/* Preloaded, this makes the library break the one promise that SABOTAGE names. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucpx.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static bool breaks(const char *promise)
{
    const char *wanted = getenv("SABOTAGE");
    return wanted != NULL && strcmp(wanted, promise) == 0;
}

static bool is_plain(const ucp_request_param_t *param)
{
    return !(param->op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE);
}

static ucp_send_nbx_callback_t send_callback;

static void call_twice(void *request, ucs_status_t status, void *arg)
{
    send_callback(request, status, arg);
    send_callback(request, status, arg);
}

static void call_nobody(void *request, ucs_status_t status, void *arg)
{
}

/* A message that goes only behind the next one on its endpoint. */
static struct {
    ucp_ep_h ep;
    void *copy;
    size_t count;
    ucp_tag_t tag;
} held;

static ucs_status_ptr_t release_held(ucp_ep_h ep, ucs_status_ptr_t result)
{
    static const ucp_request_param_t param;

    if (held.ep == ep) {
        held.ep = NULL;
        REAL(ucp_tag_send_nbx)(ep, held.copy, held.count, held.tag, &param);
    }
    return result;
}

ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param)
{
    return release_held(ep, REAL(ucp_tag_send_sync_nbx)(ep, buffer, count, tag, param));
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    ucp_request_param_t changed = *param;

    if (count > 0 && is_plain(param)) {
        if (breaks("payload")) {
            ((char *)buffer)[count - 1] ^= 1;
        } else if (breaks("order") && held.ep == NULL) {
            held = (__typeof__(held)){ep, memcpy(malloc(count), buffer, count), count, tag};
            return NULL;
        } else if (breaks("delivery")) {
            return NULL;
        } else if (breaks("peace")) {
            return UCS_STATUS_PTR(UCS_ERR_CONNECTION_RESET);
        }
    }
    send_callback = param->cb.send;
    changed.cb.send = breaks("once")         ? call_twice
                      : breaks("completion") ? call_nobody
                                             : send_callback;
    return release_held(ep, REAL(ucp_tag_send_nbx)(ep, buffer, count, tag, &changed));
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    return breaks("put") ? NULL : REAL(ucp_put_nbx)(ep, buffer, count, address, rkey, param);
}

ucs_status_ptr_t ucpx_put_signal_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     uint64_t address, ucp_rkey_h rkey, const ucpx_signal_t *signal,
                                     const ucp_request_param_t *param)
{
    count = breaks("signal") && is_plain(param) ? 0 : count;
    return REAL(ucpx_put_signal_nbx)(ep, buffer, count, address, rkey, signal, param);
}

ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t address, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param)
{
    static const uint64_t many = 1000;
    const bool is_by_one = *(const char *)buffer == 1 && ((const char *)buffer)[1] == 0;

    buffer = breaks("atomic") && is_by_one ? &many : buffer;
    return REAL(ucp_atomic_op_nbx)(ep, opcode, buffer, count, address, rkey, param);
}

static ucp_err_handler_cb_t error_handler;

static void handle_twice(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    error_handler(arg, ep, status);
    error_handler(arg, ep, status);
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p)
{
    ucp_ep_params_t changed = *params;

    error_handler = params->err_handler.cb;
    changed.err_handler.cb = breaks("handler") ? handle_twice : error_handler;
    return REAL(ucp_ep_create)(worker, &changed, ep_p);
}

/*
 * Preloaded under ucx_perftest to show that -V can fail: the fifth UCP operation of each kind goes
 * wrong, and is reported as a success.
 */
#include <ucp/api/ucp.h>

#include <dlfcn.h>
#include <stdbool.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static bool is_faulty(void)
{
    static unsigned calls;

    return ++calls == 5;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    if (is_faulty()) {
        ((char *)buffer)[count / 2] ^= 1;
    }
    return REAL(ucp_tag_send_nbx)(ep, buffer, count, tag, param);
}

/* One byte too many. */
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    if (is_faulty()) {
        ((char *)buffer)[count++] = 1;
    }
    return REAL(ucp_put_nbx)(ep, buffer, count, remote_addr, rkey, param);
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    return is_faulty() ? NULL : REAL(ucp_get_nbx)(ep, buffer, count, remote_addr, rkey, param);
}

ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param)
{
    return is_faulty()
               ? NULL
               : REAL(ucp_atomic_op_nbx)(ep, opcode, buffer, count, remote_addr, rkey, param);
}

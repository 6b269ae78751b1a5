/*
 * Preloaded under ucx_perftest to show that -V can fail: the fifth UCP operation of each kind goes
 * wrong, and is reported as a success. With FAULT_DELAY, in microseconds, a tag is only late.
 * FAULT_DENY names a system call to refuse, as a sandbox might.
 */
#include <ucp/api/ucpx.h>

#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static bool is_faulty(void)
{
    static unsigned calls;

    return ++calls == 5;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    const char *delay_usec = getenv("FAULT_DELAY");

    if (!is_faulty()) {
        /* As it should be. */
    } else if (delay_usec != NULL) {
        usleep(strtol(delay_usec, NULL, 10));
    } else if (param->op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE) {
        ((ucp_dt_iov_t *)buffer)[1].buffer = ((ucp_dt_iov_t *)buffer)[0].buffer;
    } else {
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

/* The signal goes alone, and its data goes with the next one: all is right by the round's end. */
ucs_status_ptr_t ucpx_put_signal_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     uint64_t remote_addr, ucp_rkey_h rkey,
                                     const ucpx_signal_t *signal, const ucp_request_param_t *param)
{
    static const void *late_buffer;
    static uint64_t late_addr;

    if (late_buffer != NULL) {
        REAL(ucp_put_nbx)(ep, late_buffer, count, late_addr, rkey, &(ucp_request_param_t){0});
        late_buffer = NULL;
    }
    if (is_faulty()) {
        late_buffer = buffer;
        late_addr = remote_addr;
        count = 0;
    }
    return REAL(ucpx_put_signal_nbx)(ep, buffer, count, remote_addr, rkey, signal, param);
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

static bool is_denied(const char *call)
{
    errno = EPERM;
    return strcmp(getenv("FAULT_DENY") ?: "", call) == 0;
}

int memfd_create(const char *name, unsigned flags)
{
    return is_denied(__func__) ? -1 : REAL(memfd_create)(name, flags);
}

ssize_t process_vm_readv(pid_t pid, const struct iovec *local, unsigned long local_count,
                         const struct iovec *remote, unsigned long remote_count,
                         unsigned long flags)
{
    return is_denied(__func__)
               ? -1
               : REAL(process_vm_readv)(pid, local, local_count, remote, remote_count, flags);
}

/*
 * Preloaded, it gives each tagged send an allocation and a system call. With FAULT_SHORTEN set, the
 * message also loses its last byte.
 */
#include <ucp/api/ucp.h>

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    __typeof__(ucp_tag_send_nbx) *send = dlsym(RTLD_NEXT, "ucp_tag_send_nbx");
    void *volatile memory = malloc(1);

    free(memory);
    getuid();
    return send(ep, buffer, count - (count > 0 && getenv("FAULT_SHORTEN") != NULL), tag, param);
}

#include <uct/cuda/driver.h>

#include <ucs/debug/log.h>

#include <dlfcn.h>

struct uct_cuda_driver uct_cuda;

/* Stands in for any function: the callers' arguments are left unread. */
static uct_cuda_result_t uct_cuda_missing(void)
{
    return UCT_CUDA_ERROR_NOT_SUPPORTED;
}

#define UCT_CUDA_RESOLVE(name, suffix, ...)                                                        \
    uct_cuda.name = dlsym(library, #name #suffix) ?: (void *)uct_cuda_missing;

bool uct_cuda_load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);

    if (library == NULL) {
        return false;
    }
    UCT_CUDA_FUNCTIONS(UCT_CUDA_RESOLVE)
    return true;
}

const char *uct_cuda_result_text(uct_cuda_result_t result)
{
    const char *text = NULL;

    /* The stub cannot describe even its own error. */
    if (result == UCT_CUDA_ERROR_STUB_LIBRARY) {
        return "libcuda.so.1 is the toolkit's stub";
    }
    uct_cuda.cuGetErrorString(result, &text);
    return text ?: "an unknown error";
}

ucs_status_t uct_cuda_report(const uct_cuda_fault_t *fault, const char *what)
{
    ucs_error("cannot %s: %s failed: %s (%d)", what, fault->function,
              uct_cuda_result_text(fault->result), fault->result);
    return uct_cuda_fault_status(fault);
}

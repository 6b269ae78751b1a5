#include <uct/ib/mlx5/library.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <string.h>

#define UCT_MLX5_LIBRARY "libmlx5.so.1"

/* uct_mlx5_is_supported is set last, with release order. The library is never unloaded. */
static __typeof__(mlx5dv_init_obj) *uct_mlx5_init_obj;
static __typeof__(mlx5dv_is_supported) *uct_mlx5_is_supported;

/* Prefers the libmlx5 in the same folder as the libibverbs in use. */
static void *uct_mlx5_library_open(void)
{
    char path[PATH_MAX];
    Dl_info info;

    /*
     * A function's address could belong to a preloaded wrapper, so look up a string that libibverbs
     * returns.
     */
    const char *slash =
        dladdr(ibv_wc_status_str(IBV_WC_SUCCESS), &info) ? strrchr(info.dli_fname, '/') : NULL;
    void *library = NULL;
    if (slash != NULL) {
        snprintf(path, sizeof(path), "%.*s/" UCT_MLX5_LIBRARY, (int)(slash - info.dli_fname),
                 info.dli_fname);
        library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    }
    return library ?: dlopen(UCT_MLX5_LIBRARY, RTLD_NOW | RTLD_LOCAL);
}

void uct_mlx5_library_load(void)
{
    if (uct_mlx5_is_supported != NULL) {
        return;
    }

    void *library = uct_mlx5_library_open();
    if (library == NULL) {
        errno = 0; /* dlerror() sets it */
        const char *why = dlerror();
        ucs_log(ucs_errno_is_shortage(errno) ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DEBUG,
                "rc_mlx5 is not available: %s%s", why ?: UCT_MLX5_LIBRARY, ucs_errno_cure(errno));
        return;
    }
    uct_mlx5_init_obj = dlvsym(library, "mlx5dv_init_obj", "MLX5_1.2");
    if (uct_mlx5_init_obj != NULL) {
        __atomic_store_n(&uct_mlx5_is_supported, dlsym(library, "mlx5dv_is_supported"),
                         __ATOMIC_RELEASE);
    }
}

bool uct_mlx5_library_supports(struct ibv_device *device)
{
    return __atomic_load_n(&uct_mlx5_is_supported, __ATOMIC_ACQUIRE) != NULL &&
           uct_mlx5_is_supported(device);
}

int uct_mlx5_library_init_obj(struct mlx5dv_obj *object, uint64_t type)
{
    return uct_mlx5_init_obj(object, type);
}

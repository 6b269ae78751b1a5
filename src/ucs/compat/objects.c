/* The functions that UCX's inline class, lock and profiler code calls in outside libraries. */
#include <ucs/debug/log.h>
#include <ucs/profile/profile_defs.h>
#include <ucs/type/class.h>
#include <ucs/type/spinlock.h>

#include <stdlib.h>

ucs_class_t void_class = {.name = "void"};

void *ucs_class_malloc(ucs_class_t *cls)
{
    return malloc(cls->size);
}

void ucs_class_free(void *obj)
{
    free(obj);
}

void ucs_class_call_cleanup_chain(ucs_class_t *cls, void *obj, int limit)
{
    int depth = 0;

    for (const ucs_class_t *each = cls; each != NULL; each = each->superclass) {
        depth++;
    }
    for (; cls != NULL; cls = cls->superclass, depth--) {
        if ((limit < 0 || depth <= limit) && cls->cleanup != NULL) {
            cls->cleanup(obj);
        }
    }
}

void ucs_class_check_new_func_result(ucs_status_t status, void *obj)
{
    if ((status == UCS_OK) != (obj != NULL)) {
        ucs_error("a constructor returned object %p, which contradicts its status '%s'", obj,
                  ucs_status_string(status));
    }
}

void ucs_spinlock_destroy(ucs_spinlock_t *lock)
{
    pthread_spin_destroy(&lock->lock);
}

void ucs_recursive_spinlock_destroy(ucs_recursive_spinlock_t *lock)
{
    if (lock->count != 0) {
        ucs_warn("spin lock %p is destroyed while it is held", lock);
    }
    ucs_spinlock_destroy(&lock->super);
}

const char *ucs_profile_mode_names[] = {"accum", "log", NULL};

ucs_status_t ucs_profile_init(unsigned profile_mode, const char *file_name, size_t max_file_size,
                              ucs_profile_context_t **ctx_p)
{
    *ctx_p = NULL;
    if (profile_mode != 0) {
        ucs_warn("there is no built-in profiler, so '%s' will not be written; use perf", file_name);
        return UCS_ERR_UNSUPPORTED;
    }
    return UCS_OK;
}

/* A profiler that is off owns nothing. */
void ucs_profile_cleanup(ucs_profile_context_t *ctx)
{
}

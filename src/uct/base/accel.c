/* The accelerators of the process: those of the modules, and those that the program has added. */
#include <uct/base/module.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A new vendor's module needs only its name here, and a local.mk like that of src/uct/cuda. */
static const char *const uct_accel_modules[] = {"cuda"};

/* The kernel keeps other mappings much further than this from the main thread's stack. */
#define UCT_STACK_SPAN (8UL << 20)

static struct {
    pthread_mutex_t lock;  /* of the changes */
    unsigned modules_done; /* a bit for each that has found its driver */
    const uct_accel_t *by_type[UCS_MEMORY_TYPE_LAST];
    uintptr_t heap_start, stack_end; /* 0 if unknown */
} uct_accels = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* They are fields 28 and 47. Field 2 is the program's name, which may have spaces. */
static void uct_accels_find_heap_and_stack(void)
{
    char text[1024] = "";

    ucs_sys_read_file(text, sizeof(text), "/proc/self/stat");
    const char *space = strrchr(text, ')');
    for (unsigned field = 3; space != NULL && (space = strchr(space + 1, ' ')) != NULL; field++) {
        if (field == 28 || field == 47) {
            *(field == 28 ? &uct_accels.stack_end : &uct_accels.heap_start) =
                strtoul(space, NULL, 10);
        }
    }
}

static bool uct_accels_insert(const uct_accel_t *accel)
{
    unsigned type;

    ucs_for_each_bit (type, accel->memory_types) {
        if (type == UCS_MEMORY_TYPE_HOST || type >= UCS_MEMORY_TYPE_LAST ||
            (uct_accels.by_type[type] ?: accel) != accel) {
            return false;
        }
    }
    if (uct_accels.stack_end == 0) {
        uct_accels_find_heap_and_stack();
    }
    ucs_for_each_bit (type, accel->memory_types) {
        /* Pairs with the acquire in uct_ext_accel(). */
        __atomic_store_n(&uct_accels.by_type[type], accel, __ATOMIC_RELEASE);
    }
    return true;
}

ucs_status_t uct_ext_accel_add(const uct_accel_t *accel)
{
    pthread_mutex_lock(&uct_accels.lock);
    bool is_added = uct_accels_insert(accel);
    pthread_mutex_unlock(&uct_accels.lock);

    if (!is_added) {
        ucs_error("accelerator %s claims a memory type that is taken or unknown", accel->name);
    }
    return is_added ? UCS_OK : UCS_ERR_INVALID_PARAM;
}

ucs_status_t uct_ext_accels_load(uint64_t *types_p)
{
    ucs_status_t status = UCS_OK;

    pthread_mutex_lock(&uct_accels.lock);
    for (unsigned i = 0; i < ucs_array_size(uct_accel_modules) && status == UCS_OK; i++) {
        const uct_accel_t *accel = NULL;
        if (!(uct_accels.modules_done & UCS_BIT(i))) {
            status = uct_module_accel(uct_accel_modules[i], &accel);
        }
        if (accel != NULL) {
            uct_accels.modules_done |= UCS_BIT(i);
            uct_accels_insert(accel);
        }
    }
    *types_p = 0;
    for (ucs_memory_type_t type = 0; type < UCS_MEMORY_TYPE_LAST; type++) {
        *types_p |= uct_accels.by_type[type] != NULL ? UCS_BIT(type) : 0;
    }
    pthread_mutex_unlock(&uct_accels.lock);
    return status;
}

const uct_accel_t *uct_ext_accel(ucs_memory_type_t type)
{
    return (unsigned)type < UCS_MEMORY_TYPE_LAST
               ? __atomic_load_n(&uct_accels.by_type[type], __ATOMIC_ACQUIRE)
               : NULL;
}

bool uct_ext_is_heap_or_stack(const void *address)
{
    const uintptr_t at = (uintptr_t)address;

    return (uct_accels.stack_end != 0 && uct_accels.stack_end - at < UCT_STACK_SPAN) ||
           (uct_accels.heap_start != 0 && at >= uct_accels.heap_start && at < (uintptr_t)sbrk(0));
}

ucs_memory_type_t uct_ext_accel_detect(uint64_t types, const void *buffer,
                                       ucs_sys_device_t *device_p)
{
    ucs_memory_type_t type = UCS_MEMORY_TYPE_HOST;

    while (types != 0 && type == UCS_MEMORY_TYPE_HOST) {
        const uct_accel_t *accel = uct_ext_accel(__builtin_ctzl(types));
        type = accel->detect(buffer, device_p);
        types &= ~accel->memory_types;
    }
    return type;
}

/*
 * What an address is, and allocation. Nothing about an address is remembered: freed addresses come
 * back, even as host memory, so each question goes to the driver.
 */
#include <uct/cuda/cuda.h>

#include <ucs/datastruct/hash.h>
#include <ucs/sys/sys.h>

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

#define UCT_CUDA_MAX_DEVICES 64

/* The device's number in ucs's topology. */
static ucs_sys_device_t uct_cuda_sys_device(int ordinal)
{
    static uint16_t known[UCT_CUDA_MAX_DEVICES]; /* that number plus 1, or 0 */
    ucs_sys_device_t found = UCS_SYS_DEVICE_ID_UNKNOWN;
    int device, domain, bus, slot;

    if ((unsigned)ordinal >= UCT_CUDA_MAX_DEVICES) {
        return found;
    }
    unsigned entry = __atomic_load_n(&known[ordinal], __ATOMIC_RELAXED);
    if (entry != 0) {
        return entry - 1;
    }
    if (!uct_cuda.cuDeviceGet(&device, ordinal) &&
        !uct_cuda.cuDeviceGetAttribute(&domain, UCT_CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, device) &&
        !uct_cuda.cuDeviceGetAttribute(&bus, UCT_CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device) &&
        !uct_cuda.cuDeviceGetAttribute(&slot, UCT_CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, device)) {
        ucs_topo_find_device_by_bus_id(&(ucs_sys_bus_id_t){domain, bus, slot, 0}, &found);
        __atomic_store_n(&known[ordinal], found + 1, __ATOMIC_RELAXED);
    }
    return found;
}

/* The kernel reads the set of signals before it refuses the made-up operation. */
static bool uct_cuda_cpu_can_read(const void *buffer)
{
    uintptr_t word = ucs_align_down((uintptr_t)buffer, sizeof(uint64_t));

    return syscall(SYS_rt_sigprocmask, -1, word, NULL, sizeof(uint64_t)) == 0 || errno != EFAULT;
}

/*
 * A driver that nobody has started has no memory. One that fails otherwise, as after a fault in a
 * kernel, must not stop host messages, nor have the CPU touch a device address.
 */
static ucs_memory_type_t uct_cuda_guess(const void *buffer, uct_cuda_result_t result)
{
    return result == UCT_CUDA_ERROR_NOT_INITIALIZED || result == UCT_CUDA_ERROR_NO_DEVICE ||
                   result == UCT_CUDA_ERROR_STUB_LIBRARY || uct_cuda_cpu_can_read(buffer)
               ? UCS_MEMORY_TYPE_HOST
               : UCS_MEMORY_TYPE_CUDA;
}

ucs_memory_type_t uct_cuda_detect(const void *buffer, ucs_sys_device_t *device_p)
{
    static const int names[] = {
        UCT_CU_POINTER_ATTRIBUTE_MEMORY_TYPE, UCT_CU_POINTER_ATTRIBUTE_IS_MANAGED,
        UCT_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, UCT_CU_POINTER_ATTRIBUTE_SYNC_MEMOPS};
    int type = 0, is_managed = 0, ordinal = -1, is_synchronous = 0;
    void *values[] = {&type, &is_managed, &ordinal, &is_synchronous};

    uct_cuda_result_t result =
        uct_cuda.cuPointerGetAttributes(ucs_array_size(names), names, values, buffer);
    if (ucs_unlikely(result != UCT_CUDA_SUCCESS)) {
        *device_p = UCS_SYS_DEVICE_ID_UNKNOWN;
        return uct_cuda_guess(buffer, result);
    }
    if (type != UCT_CU_MEMORYTYPE_DEVICE && !is_managed) {
        return UCS_MEMORY_TYPE_HOST;
    }

    /*
     * cudaMemcpy() may return before the data is on the device. With this attribute it does not,
     * and programs that send right afterwards rely on UCX to set it. VMM memory refuses it.
     */
    if (!is_synchronous) {
        uct_cuda.cuPointerSetAttribute(&(int){true}, UCT_CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, buffer);
    }
    *device_p = uct_cuda_sys_device(ordinal);
    return is_managed ? UCS_MEMORY_TYPE_CUDA_MANAGED : UCS_MEMORY_TYPE_CUDA;
}

/* The span of the one allocation or mapping at an address. */
static bool uct_cuda_span_at(const void *address, uct_cuda_span_t *span, uct_cuda_fault_t *fault)
{
    static const int names[] = {
        UCT_CU_POINTER_ATTRIBUTE_BUFFER_ID, UCT_CU_POINTER_ATTRIBUTE_IS_MANAGED,
        UCT_CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        UCT_CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, UCT_CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE};
    uint64_t is_managed = 0, has_handle = 0, handle_types = 0, pool = 0;
    void *values[] = {&span->id, &is_managed, &has_handle, &handle_types, &pool};

    if (!UCT_CUDA_TRY(fault, cuPointerGetAttributes, ucs_array_size(names), names, values,
                      address) ||
        !UCT_CUDA_TRY(fault, cuMemGetAddressRange, &span->start, &span->length, address)) {
        return false;
    }
    span->is_managed = is_managed;
    span->sharing = is_managed || pool ? UCT_CUDA_PRIVATE
                    : has_handle       ? UCT_CUDA_BY_HANDLE
                    : handle_types & UCT_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                        ? UCT_CUDA_BY_DESCRIPTOR
                        : UCT_CUDA_PRIVATE;
    return true;
}

bool uct_cuda_span_of(const void *buffer, size_t length, uct_cuda_span_t *span,
                      uct_cuda_fault_t *fault)
{
    uct_cuda_span_t next;

    if (!uct_cuda_span_at(buffer, span, fault)) {
        return false;
    }
    while (span->start + span->length < (const char *)buffer + length) {
        if (!uct_cuda_span_at(span->start + span->length, &next, fault)) {
            return false;
        }
        span->length = next.start + next.length - span->start;
        span->id =
            (uint64_t)ucs_hash_words(span->id, next.id) << 32 | ucs_hash_words(next.id, ~span->id);
        span->is_managed |= next.is_managed;
        if (span->sharing != UCT_CUDA_BY_DESCRIPTOR || next.sharing != UCT_CUDA_BY_DESCRIPTOR) {
            span->sharing = UCT_CUDA_PRIVATE;
        }
    }
    return true;
}

ucs_status_t uct_cuda_allocate(ucs_memory_type_t type, size_t length, void **buffer_p)
{
    uct_cuda_fault_t fault = {0};
    uct_cuda_context_t context;

    if (uct_cuda_context_choose(&context, &fault) && uct_cuda_enter(&context, &fault)) {
        if (type == UCS_MEMORY_TYPE_CUDA_MANAGED) {
            UCT_CUDA_TRY(&fault, cuMemAllocManaged, buffer_p, length, UCT_CU_MEM_ATTACH_GLOBAL);
        } else {
            UCT_CUDA_TRY(&fault, cuMemAlloc, buffer_p, length);
        }
        uct_cuda_leave();
    }
    return fault.result == UCT_CUDA_SUCCESS ? UCS_OK
                                            : uct_cuda_report(&fault, "allocate GPU memory");
}

/* A reset of its context has freed the buffer already. One failed call must not leak it. */
void uct_cuda_free(void *buffer)
{
    uct_cuda_context_t context;
    uct_cuda_fault_t fault;
    ucs_sys_device_t device;

    if (uct_cuda_detect(buffer, &device) == UCS_MEMORY_TYPE_HOST) {
        return;
    }

    /* A call that fails only once must not leak the buffer. */
    bool has_context = uct_cuda_context_of(buffer, &context, &fault);
    if ((has_context || uct_cuda_context_of(buffer, &context, &fault)) &&
        uct_cuda_enter(&context, &fault)) {
        uct_cuda.cuMemFree(buffer);
        uct_cuda_leave();
    }
}

ucs_sys_device_t uct_cuda_current_device(void)
{
    uct_cuda_context_t context;
    int count;

    if (uct_cuda_context_current(&context)) {
        return uct_cuda_sys_device(context.device);
    }
    return uct_cuda.cuDeviceGetCount(&count) == UCT_CUDA_SUCCESS && count == 1
               ? uct_cuda_sys_device(0)
               : UCS_SYS_DEVICE_ID_UNKNOWN;
}

bool uct_cuda_find_extent(const void *buffer, size_t length, uct_accel_extent_t *extent)
{
    uct_cuda_context_t context;
    uct_cuda_fault_t fault;
    uct_cuda_span_t span;

    if (!uct_cuda_context_of(buffer, &context, &fault) || !uct_cuda_enter(&context, &fault)) {
        return false;
    }
    bool is_found = uct_cuda_span_of(buffer, length, &span, &fault) && !span.is_managed;
    uct_cuda_leave();
    if (is_found) {
        *extent = (uct_accel_extent_t){span.id, span.start, span.length,
                                       uct_cuda_sys_device(context.device)};
    }
    return is_found;
}

uint64_t uct_cuda_allocation_id(const void *address)
{
    static const int name = UCT_CU_POINTER_ATTRIBUTE_BUFFER_ID;
    uint64_t id = 0;
    void *value = &id;

    return uct_cuda.cuPointerGetAttributes(1, &name, &value, address) == UCT_CUDA_SUCCESS ? id : 0;
}

/* The driver exports whole pages of the host's size. */
int uct_cuda_open_dmabuf(void *start, size_t length, size_t *offset_p)
{
    const size_t page = ucs_sys_page_size(), offset = *offset_p = (uintptr_t)start % page;
    uct_cuda_context_t context;
    uct_cuda_fault_t fault;
    int fd = -1;

    if (uct_cuda_context_of(start, &context, &fault) && uct_cuda_enter(&context, &fault)) {
        if (!UCT_CUDA_TRY(&fault, cuMemGetHandleForAddressRange, &fd, (char *)start - offset,
                          ucs_align_up(offset + length, page),
                          UCT_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0)) {
            fd = -1;
        }
        uct_cuda_leave();
    }
    return fd;
}

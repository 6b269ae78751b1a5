/* The public calls for memory: registration, allocation and remote keys. */
#include <uct/base/iface.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

/* The handle for an md that needs no registration. It only has to be non-NULL. */
static char uct_md_no_registration;

const char *uct_alloc_method_names[] = {
    [UCT_ALLOC_METHOD_THP] = "thp",   [UCT_ALLOC_METHOD_MD] = "md",
    [UCT_ALLOC_METHOD_HEAP] = "heap", [UCT_ALLOC_METHOD_MMAP] = "mmap",
    [UCT_ALLOC_METHOD_HUGE] = "huge", [UCT_ALLOC_METHOD_LAST] = NULL};

void uct_md_close(uct_md_h md)
{
    if (md->ops->close != NULL) {
        md->ops->close(md);
    } else {
        free(md);
    }
}

ucs_status_t uct_md_query(uct_md_h md, uct_md_attr_t *attr)
{
    *attr = md->attr;
    return UCS_OK;
}

ucs_status_t uct_ext_md_register(uct_md_h md, ucs_memory_type_t type, void *address, size_t length,
                                 unsigned flags, uct_mem_h *memh_p)
{
    if (!(md->attr.cap.flags & UCT_MD_FLAG_REG) || !(md->attr.cap.reg_mem_types & UCS_BIT(type))) {
        return UCS_ERR_UNSUPPORTED;
    }
    if (address == NULL || length == 0) {
        if (!(flags & UCT_MD_MEM_FLAG_HIDE_ERRORS)) {
            ucs_error("cannot register %zu bytes at %p", length, address);
        }
        return UCS_ERR_INVALID_PARAM;
    }
    if (md->ops->mem_reg == NULL) {
        *memh_p = &uct_md_no_registration;
        return UCS_OK;
    }
    return type == UCS_MEMORY_TYPE_HOST
               ? md->ops->mem_reg(md, address, length, flags, memh_p)
               : md->ops->mem_reg_device(md, uct_ext_accel(type), address, length, flags, memh_p);
}

ucs_status_t uct_md_mem_reg(uct_md_h md, void *address, size_t length, unsigned flags,
                            uct_mem_h *memh_p)
{
    const uint64_t types = md->attr.cap.reg_mem_types & ~UCS_BIT(UCS_MEMORY_TYPE_HOST);
    ucs_sys_device_t device;

    return uct_ext_md_register(md, uct_ext_accel_detect(types, address, &device), address, length,
                               flags, memh_p);
}

ucs_status_t uct_md_mem_dereg(uct_md_h md, uct_mem_h memh)
{
    if (memh == &uct_md_no_registration) {
        return UCS_OK;
    }
    return md->ops->mem_dereg != NULL ? md->ops->mem_dereg(md, memh) : UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_md_mkey_pack(uct_md_h md, uct_mem_h memh, void *buffer)
{
    if (md->ops->mkey_pack != NULL) {
        md->ops->mkey_pack(md, memh, buffer);
    }
    return UCS_OK;
}

ucs_status_t uct_rkey_unpack(uct_component_h component, const void *buffer,
                             uct_rkey_bundle_t *bundle)
{
    *bundle = (uct_rkey_bundle_t){0};
    return component->rkey_unpack != NULL ? component->rkey_unpack(buffer, bundle) : UCS_OK;
}

ucs_status_t uct_rkey_ptr(uct_component_h component, uct_rkey_bundle_t *bundle,
                          uint64_t remote_address, void **address_p)
{
    if (!(component->flags & UCT_COMPONENT_FLAG_RKEY_PTR)) {
        return UCS_ERR_UNSUPPORTED;
    }

    const uct_mapping_t *mapping = bundle->handle;
    void *address = *address_p = (void *)(remote_address + bundle->rkey);
    return mapping == NULL || (address >= mapping->start && address <= mapping->end)
               ? UCS_OK
               : UCS_ERR_INVALID_ADDR;
}

ucs_status_t uct_rkey_release(uct_component_h component, const uct_rkey_bundle_t *bundle)
{
    if (component->rkey_release != NULL) {
        component->rkey_release(bundle);
    }
    return UCS_OK;
}

static bool uct_mem_alloc_from_md(const uct_mem_alloc_params_t *params, unsigned flags,
                                  uct_allocated_memory_t *mem)
{
    unsigned count = params->field_mask & UCT_MEM_ALLOC_PARAM_FIELD_MDS ? params->mds.count : 0;

    for (unsigned i = 0; i < count; i++) {
        uct_md_h md = params->mds.mds[i];
        if (md->ops->mem_alloc != NULL &&
            md->ops->mem_alloc(md, &mem->address, &mem->length, flags, &mem->memh) == UCS_OK) {
            mem->md = md;
            return true;
        }
    }
    return false;
}

/* Every method but an md is an anonymous mapping, with huge pages where the kernel can. */
static bool uct_mem_alloc_anonymous(uct_alloc_method_t method, unsigned flags,
                                    uct_allocated_memory_t *mem)
{
    size_t length = ucs_align_up(mem->length, ucs_sys_page_size());
    int fixed = flags & UCT_MD_MEM_FLAG_FIXED ? MAP_FIXED : 0;

    void *address = mmap(mem->address, length, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | fixed, -1, 0);
    if (address == MAP_FAILED) {
        return false;
    }
    if (method == UCT_ALLOC_METHOD_THP || method == UCT_ALLOC_METHOD_HUGE) {
        madvise(address, length, MADV_HUGEPAGE);
    }
    mem->address = address;
    mem->length = length;
    return true;
}

ucs_status_t uct_mem_alloc(size_t length, const uct_alloc_method_t *methods, unsigned count,
                           const uct_mem_alloc_params_t *params, uct_allocated_memory_t *mem)
{
    uint64_t fields = params->field_mask;
    unsigned flags = fields & UCT_MEM_ALLOC_PARAM_FIELD_FLAGS ? params->flags : 0;
    void *address = fields & UCT_MEM_ALLOC_PARAM_FIELD_ADDRESS ? params->address : NULL;

    if ((fields & UCT_MEM_ALLOC_PARAM_FIELD_MEM_TYPE) && params->mem_type != UCS_MEMORY_TYPE_HOST) {
        ucs_error("only host memory can be allocated");
        return UCS_ERR_UNSUPPORTED;
    }
    if (length == 0 || ((flags & UCT_MD_MEM_FLAG_FIXED) &&
                        (address == NULL || (uintptr_t)address % ucs_sys_page_size() != 0))) {
        ucs_error("cannot allocate %zu bytes at %p: it takes a length, and a fixed address must "
                  "start a page",
                  length, address);
        return UCS_ERR_INVALID_PARAM;
    }

    for (unsigned i = 0; i < count; i++) {
        *mem = (uct_allocated_memory_t){.address = address,
                                        .length = length,
                                        .method = methods[i],
                                        .mem_type = UCS_MEMORY_TYPE_HOST,
                                        .sys_device = UCS_SYS_DEVICE_ID_UNKNOWN};
        if (methods[i] == UCT_ALLOC_METHOD_MD ? uct_mem_alloc_from_md(params, flags, mem)
                                              : uct_mem_alloc_anonymous(methods[i], flags, mem)) {
            return UCS_OK;
        }
    }
    ucs_error("no memory for %zu bytes%s", length, ucs_errno_cure(ENOMEM));
    return UCS_ERR_NO_MEMORY;
}

ucs_status_t uct_mem_free(const uct_allocated_memory_t *mem)
{
    if (mem->method == UCT_ALLOC_METHOD_MD) {
        mem->md->ops->mem_free(mem->md, mem->memh);
        return UCS_OK;
    }
    return munmap(mem->address, mem->length) == 0 ? UCS_OK : UCS_ERR_INVALID_PARAM;
}

ucs_status_t uct_iface_mem_alloc(uct_iface_h iface, size_t length, unsigned flags, const char *name,
                                 uct_allocated_memory_t *mem)
{
    static const uct_alloc_method_t methods[] = {UCT_ALLOC_METHOD_MD, UCT_ALLOC_METHOD_THP};
    uct_md_h md = uct_base_iface(iface)->md;
    uct_mem_alloc_params_t params = {.field_mask = UCT_MEM_ALLOC_PARAM_FIELD_FLAGS |
                                                   UCT_MEM_ALLOC_PARAM_FIELD_MDS,
                                     .flags = flags,
                                     .mds = {&md, 1}};

    /* An md that allocates memory has no rkey for memory from any other source. */
    ucs_status_t status = uct_mem_alloc(length, methods, md->ops->mem_alloc ? 1 : 2, &params, mem);
    if (status != UCS_OK || mem->method == UCT_ALLOC_METHOD_MD) {
        return status;
    }

    mem->md = md;
    if (md->attr.cap.flags & UCT_MD_FLAG_REG) {
        status = uct_md_mem_reg(md, mem->address, mem->length, flags, &mem->memh);
    }
    if (status != UCS_OK) {
        uct_mem_free(mem);
    }
    return status;
}

void uct_iface_mem_free(const uct_allocated_memory_t *mem)
{
    if (mem->method != UCT_ALLOC_METHOD_MD && mem->memh != UCT_MEM_HANDLE_NULL) {
        uct_md_mem_dereg(mem->md, mem->memh);
    }
    uct_mem_free(mem);
}

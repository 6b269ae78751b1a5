#include <uct/base/direct.h>

#include <ucs/arch/cpu.h>

#include <limits.h>
#include <string.h>

#define UCT_DIRECT_MAX_IOV 16

static void *uct_direct_address(uint64_t remote_address, uct_rkey_t rkey)
{
    return (void *)(remote_address + rkey);
}

static ucs_status_t uct_direct_put_short(uct_ep_h ep, const void *buffer, unsigned length,
                                         uint64_t address, uct_rkey_t rkey)
{
    ucs_copy_small(uct_direct_address(address, rkey), buffer, length);
    return UCS_OK;
}

static ssize_t uct_direct_put_bcopy(uct_ep_h ep, uct_pack_callback_t pack, void *arg,
                                    uint64_t address, uct_rkey_t rkey)
{
    return pack(uct_direct_address(address, rkey), arg);
}

static ucs_status_t uct_direct_put_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count,
                                         uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    uct_iov_gather(uct_direct_address(address, rkey), iov, count);
    return UCS_OK;
}

static ucs_status_t uct_direct_get_short(uct_ep_h ep, void *buffer, unsigned length,
                                         uint64_t address, uct_rkey_t rkey)
{
    ucs_copy_small(buffer, uct_direct_address(address, rkey), length);
    return UCS_OK;
}

static ucs_status_t uct_direct_get_bcopy(uct_ep_h ep, uct_unpack_callback_t unpack, void *arg,
                                         size_t length, uint64_t address, uct_rkey_t rkey,
                                         uct_completion_t *comp)
{
    unpack(arg, uct_direct_address(address, rkey), length);
    return UCS_OK;
}

static ucs_status_t uct_direct_get_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count,
                                         uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    for (size_t i = 0; i < count; i++) {
        ucs_copy_small(iov[i].buffer, uct_direct_address(address, rkey), uct_iov_length(&iov[i]));
        address += uct_iov_length(&iov[i]);
    }
    return UCS_OK;
}

static ucs_status_t uct_direct_fetch32(uct_ep_h ep, unsigned op, uint32_t value, uint32_t *result,
                                       uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    if (op >= UCT_ATOMIC_OP_CSWAP) {
        return UCS_ERR_UNSUPPORTED;
    }
    *result = uct_direct_atomic(uct_direct_address(address, rkey), sizeof(value), op, value, 0);
    return UCS_OK;
}

static ucs_status_t uct_direct_fetch64(uct_ep_h ep, unsigned op, uint64_t value, uint64_t *result,
                                       uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    if (op >= UCT_ATOMIC_OP_CSWAP) {
        return UCS_ERR_UNSUPPORTED;
    }
    *result = uct_direct_atomic(uct_direct_address(address, rkey), sizeof(value), op, value, 0);
    return UCS_OK;
}

static ucs_status_t uct_direct_post32(uct_ep_h ep, unsigned op, uint32_t value, uint64_t address,
                                      uct_rkey_t rkey)
{
    return uct_direct_fetch32(ep, op, value, &value, address, rkey, NULL);
}

static ucs_status_t uct_direct_post64(uct_ep_h ep, unsigned op, uint64_t value, uint64_t address,
                                      uct_rkey_t rkey)
{
    return uct_direct_fetch64(ep, op, value, &value, address, rkey, NULL);
}

static ucs_status_t uct_direct_cswap32(uct_ep_h ep, uint32_t compare, uint32_t swap,
                                       uint64_t address, uct_rkey_t rkey, uint32_t *result,
                                       uct_completion_t *comp)
{
    *result = uct_direct_atomic(uct_direct_address(address, rkey), sizeof(swap),
                                UCT_ATOMIC_OP_CSWAP, swap, compare);
    return UCS_OK;
}

static ucs_status_t uct_direct_cswap64(uct_ep_h ep, uint64_t compare, uint64_t swap,
                                       uint64_t address, uct_rkey_t rkey, uint64_t *result,
                                       uct_completion_t *comp)
{
    *result = uct_direct_atomic(uct_direct_address(address, rkey), sizeof(swap),
                                UCT_ATOMIC_OP_CSWAP, swap, compare);
    return UCS_OK;
}

void uct_direct_enable(uct_base_iface_t *iface)
{
    uct_iface_ops_t *ops = &iface->super.ops;
    ops->ep_put_short = uct_direct_put_short;
    ops->ep_put_bcopy = uct_direct_put_bcopy;
    ops->ep_put_zcopy = uct_direct_put_zcopy;
    ops->ep_get_short = uct_direct_get_short;
    ops->ep_get_bcopy = uct_direct_get_bcopy;
    ops->ep_get_zcopy = uct_direct_get_zcopy;
    ops->ep_atomic32_post = uct_direct_post32;
    ops->ep_atomic64_post = uct_direct_post64;
    ops->ep_atomic32_fetch = uct_direct_fetch32;
    ops->ep_atomic64_fetch = uct_direct_fetch64;
    ops->ep_atomic_cswap32 = uct_direct_cswap32;
    ops->ep_atomic_cswap64 = uct_direct_cswap64;

    uct_iface_attr_t *attr = &iface->attr;
    attr->cap.flags |= UCT_IFACE_FLAG_PUT_SHORT | UCT_IFACE_FLAG_PUT_BCOPY |
                       UCT_IFACE_FLAG_PUT_ZCOPY | UCT_IFACE_FLAG_GET_SHORT |
                       UCT_IFACE_FLAG_GET_BCOPY | UCT_IFACE_FLAG_GET_ZCOPY |
                       UCT_IFACE_FLAG_ATOMIC_CPU;
    attr->cap.put.max_short = attr->cap.get.max_short = UINT_MAX;
    attr->cap.put.max_bcopy = attr->cap.get.max_bcopy = SIZE_MAX;
    attr->cap.put.max_zcopy = attr->cap.get.max_zcopy = SIZE_MAX;
    attr->cap.put.max_iov = attr->cap.get.max_iov = UCT_DIRECT_MAX_IOV;
    attr->cap.atomic64.op_flags = attr->cap.atomic32.op_flags = UCS_MASK(UCT_ATOMIC_OP_SWAP);
    attr->cap.atomic64.fop_flags = attr->cap.atomic32.fop_flags = UCS_MASK(UCT_ATOMIC_OP_LAST);
}

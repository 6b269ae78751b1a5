/* The mapped memory of harness.h. */
#include "foreign.h"

#include <algorithm>

ucp_mem_map_params_t map_params(void *address, size_t length, unsigned flags)
{
    auto params = masked<ucp_mem_map_params_t>(UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                               UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                               UCP_MEM_MAP_PARAM_FIELD_FLAGS);
    params.address = address;
    params.length = length;
    params.flags = flags;
    return params;
}

Bytes packed_key(ucp_context_h context, ucp_mem_h memh)
{
    void *buffer;
    size_t size;
    ok(ucp_rkey_pack(context, memh, &buffer, &size));
    Bytes copy = bytes_at(buffer, size);
    ucp_rkey_buffer_release(buffer);
    return copy;
}

Bytes resealed(Bytes packed)
{
    constexpr size_t CHECKSUM = 8, SEAL_SIZE = 12;
    uint32_t crc = UINT32_MAX;
    for (size_t bit = SEAL_SIZE * 8; bit < packed.size() * 8; bit++) {
        crc = crc >> 1 ^ ((crc ^ packed[bit / 8] >> bit % 8) & 1 ? 0x82f63b78 : 0);
    }
    crc = ~crc;
    memcpy(&packed[CHECKSUM], &crc, sizeof(crc));
    return packed;
}

Window::Window(const Node &owner, ucp_ep_h ep, size_t size, unsigned flags)
    : context(owner.context), heap(flags & UCP_MEM_MAP_ALLOCATE ? 0 : size)
{
    if (is_foreign(TARGET) && !(flags & (UCP_MEM_MAP_ALLOCATE | FOR_ATOMICS))) {
        std::fill(heap.begin(), heap.end(), JUNK);
        foreign = std::make_shared<ForeignBuffer>(heap.data(), size, TARGET);
        map(ep, map_params(foreign->address, size, flags));
        base = foreign->view;
    } else {
        map(ep, map_params(heap.data(), size, flags & ~FOR_ATOMICS));
        std::fill_n(base, size, JUNK);
    }
}

Window::Window(const Node &owner, ucp_ep_h ep, const ucp_mem_map_params_t &params)
    : context(owner.context)
{
    map(ep, params);
}

void Window::map(ucp_ep_h ep, const ucp_mem_map_params_t &params)
{
    ok(ucp_mem_map(context, &params, &memh));
    auto attr = masked<ucp_mem_attr_t>(UCP_MEM_ATTR_FIELD_ADDRESS);
    ok(ucp_mem_query(memh, &attr));
    bool allocated = params.flags & UCP_MEM_MAP_ALLOCATE;
    base = static_cast<uint8_t *>(allocated ? attr.address : params.address);
    if (ep != nullptr) {
        ok(ucp_ep_rkey_unpack(ep, packed_key(context, memh).data(), &key));
    }
}

Window::~Window()
{
    if (key != nullptr) {
        ucp_rkey_destroy(key);
    }
    expect_status(UCS_OK, ucp_mem_unmap(context, memh));
}

uint64_t Window::at(size_t offset) const
{
    return reinterpret_cast<uintptr_t>(foreign != nullptr ? foreign->address : base) + offset;
}

Bytes Window::read(size_t offset, size_t size) const
{
    if (foreign == nullptr) {
        return bytes_at(base + offset, size);
    }
    Bytes bytes(size);
    foreign->read(offset, bytes.data(), size);
    return bytes;
}

void Window::write(size_t offset, const Bytes &bytes) const
{
    if (foreign != nullptr) {
        foreign->write(offset, bytes.data(), bytes.size());
    } else {
        std::copy(bytes.begin(), bytes.end(), base + offset);
    }
}

uint64_t *Window::word(size_t offset) const
{
    return reinterpret_cast<uint64_t *>(base + offset);
}

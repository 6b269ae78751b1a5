#include <ucp/wire/address.h>

#include <ucs/sys/compiler.h>

const char *ucp_address_unpack(const void *packed, size_t max_length, ucp_peer_address_t *address)
{
    const ucp_address_head_t *head = packed;
    const char *fault = ucp_wire_check_seal(packed, UCP_ADDRESS_MAGIC, sizeof(*head), max_length);
    if (fault != NULL) {
        return fault;
    }

    size_t offset = sizeof(*head);
    for (unsigned i = 0; i < head->count; i++) {
        const ucp_address_entry_t *entry = UCS_PTR_BYTE_OFFSET(head, offset);
        if (i == UCP_MAX_RESOURCES || offset + sizeof(*entry) > head->seal.length ||
            offset + ucp_address_entry_size(entry) > head->seal.length ||
            entry->md >= UCP_MAX_MDS ||
            !(entry->bandwidth >= 1 && entry->latency >= 0 && entry->latency < 1e3)) {
            return "has a malformed entry";
        }
        address->entries[i] = entry;
        offset += ucp_address_entry_size(entry);
    }
    address->head = head;
    return NULL;
}

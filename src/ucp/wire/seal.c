#include <ucp/wire/seal.h>

#include <ucs/sys/sys.h>

#include <string.h>

void ucp_wire_seal(void *blob, const char *magic, size_t length)
{
    ucp_wire_seal_t *seal = blob;

    memcpy(seal->magic, magic, sizeof(seal->magic));
    seal->version = UCP_WIRE_VERSION;
    seal->length = length;
    seal->length_inverted = ~length;
    seal->checksum = ucs_checksum32(0, seal + 1, length - sizeof(*seal));
}

const char *ucp_wire_check_seal(const void *blob, const char *magic, size_t min_length,
                                size_t max_length)
{
    const ucp_wire_seal_t *seal = blob;

    if (blob == NULL || max_length < sizeof(*seal)) {
        return "is missing";
    }
    /* A foreign blob may be very short, so stop at the first byte that differs. */
    if (strncmp(blob, magic, sizeof(seal->magic)) != 0) {
        return "is not Laneway's: every process of a job must run Laneway, and none UCX";
    }
    if (seal->version != UCP_WIRE_VERSION) {
        return "comes from a Laneway release with another wire format";
    }
    if ((seal->length ^ seal->length_inverted) != UINT16_MAX || seal->length < min_length ||
        seal->length > max_length ||
        seal->checksum != ucs_checksum32(0, seal + 1, seal->length - sizeof(*seal))) {
        return "is garbled or cut short";
    }
    return NULL;
}

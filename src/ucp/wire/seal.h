/*
 * The header of an address or a packed rkey. Programs pass those back without a length, so the seal
 * gives one, with a version and a checksum.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Covers every format in this folder but the listener's frames. */
#define UCP_WIRE_VERSION 3

typedef struct __attribute__((packed)) {
    char magic[3];
    uint8_t version;
    uint16_t length; /* including the seal */
    uint16_t length_inverted;
    uint32_t checksum; /* of what follows the seal */
} ucp_wire_seal_t;

void ucp_wire_seal(void *blob, const char *magic, size_t length);

/* Returns NULL if the blob is whole and min_length to max_length long, or else what is wrong. */
const char *ucp_wire_check_seal(const void *blob, const char *magic, size_t min_length,
                                size_t max_length);

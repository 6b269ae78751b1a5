/* What a client and a listener send each other over their socket; see connect/socket.h. */
#pragma once

#include <stdint.h>

#define UCP_WIRE_FRAME_MAGIC 0x3173574c /* "LWs1" */

typedef struct {
    uint32_t magic;
    int16_t status;
    uint16_t address_length; /* of the worker address that follows */
    uint64_t key;
    uint64_t client_id;
} ucp_wire_frame_t;

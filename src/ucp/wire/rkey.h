/* A packed rkey: a region's bounds and rights, and its key for each memory domain (md). */
#pragma once

#include <ucp/wire/address.h>

#include <uct/ext.h>

/* Who may do the atomics on a region. Both may only if the NIC is coherent with the CPUs. */
typedef struct {
    uint8_t by_cpu;
    uint8_t md; /* of the owner's NIC, or UCP_NO_MD */
} ucp_atomic_domain_t;

#define UCP_RKEY_MAGIC "LWk"

/* A ucp_packed_md_key_t follows for each md, up to the length in the seal. */
typedef struct __attribute__((packed)) {
    ucp_wire_seal_t seal;
    uint32_t access;
    uint64_t context_id;
    uint64_t region;
    uint64_t address;
    uint64_t length;
    union {
        uct_region_key_t kernel_key; /* for host memory; zeros if there is none */
        uct_accel_key_t gpu_key;     /* the same for device memory */
    };
    ucp_atomic_domain_t domain;
    uint8_t memory_type;
} ucp_packed_rkey_t;

typedef struct {
    uint8_t md : 7;
    uint8_t is_far : 1; /* another md is nearer to the GPU that has the region */
    uint8_t component;  /* a checksum of its name */
    uint8_t length;
    uint8_t bytes[];
} ucp_packed_md_key_t;

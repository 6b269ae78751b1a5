/*
 * How a transport describes itself: a component opens memory domains (md), and an md has devices
 * on which its transports open interfaces. All of it is constant data and plain functions;
 * component.c and md.c put the public API over it. An md may be used from any thread.
 */
#pragma once

#include <uct/ext.h>

/* Shows that a module is of the same release as libuct. Changes with these structs. */
#define UCT_COMPONENT_MAGIC 0x3530746375574c00

typedef struct uct_transport {
    const char *name;
    const ucs_settings_table_t *settings; /* may be NULL */

    /* Appends to the list with uct_resource_add(). NULL: one device, "memory", of device_type. */
    ucs_status_t (*list_devices)(uct_md_h md, uct_tl_resource_desc_t **list, unsigned *count);
    uct_device_type_t device_type;
    bool is_fallback; /* see uct_transport_info_t */

    /* Checks the device's name if it lists devices. `settings` is the struct of the table above. */
    ucs_status_t (*iface_open)(uct_md_h md, uct_worker_h worker, const uct_iface_params_t *params,
                               const void *settings, uct_iface_h *iface_p);
} uct_transport_t;

/* An operation that is NULL is unsupported, except where it says otherwise. */
struct uct_md_ops {
    void (*close)(uct_md_h md); /* NULL: free() */

    /* NULL with UCT_MD_FLAG_REG: the transport reaches any memory, and needs no key. */
    ucs_status_t (*mem_reg)(uct_md_h md, void *address, size_t length, unsigned flags,
                            uct_mem_h *memh_p);
    ucs_status_t (*mem_dereg)(uct_md_h md, uct_mem_h memh);

    /* Both or neither. Opening the md asks the first. For the second, see uct_ext_md_register(). */
    bool (*reaches)(uct_md_h md, const uct_accel_t *accel);
    ucs_status_t (*mem_reg_device)(uct_md_h md, const uct_accel_t *accel, void *address,
                                   size_t length, unsigned flags, uct_mem_h *memh_p);

    /* *address_p is a hint, or binding with UCT_MD_MEM_FLAG_FIXED. *length_p may grow. */
    ucs_status_t (*mem_alloc)(uct_md_h md, void **address_p, size_t *length_p, unsigned flags,
                              uct_mem_h *memh_p);
    void (*mem_free)(uct_md_h md, uct_mem_h memh);

    /* Writes attr.rkey_packed_size bytes, at any alignment. */
    void (*mkey_pack)(uct_md_h md, uct_mem_h memh, void *buffer);

    /* See uct_ext_region_open(). */
    ucs_status_t (*region_open)(uct_md_h md, uct_region_key_t *key);
    void (*region_close)(uct_md_h md, const uct_region_key_t *key);

    /* Whether a device leads only to this host's containers or VMs. NULL: none does. */
    bool (*is_host_only)(uct_md_h md, const char *device);
};

struct uct_md {
    uct_component_h component;
    const uct_md_ops_t *ops;
    uct_md_attr_t attr;
    uint64_t atomic_flags; /* of a NIC: the UCT_IFACE_FLAG_ATOMIC_* of its interfaces */
    ucs_linear_func_t transient_reg_cost; /* for a buffer that is used again and again */
};

struct uct_component {
    uint64_t magic;
    const char *name;
    uint64_t flags;                           /* UCT_COMPONENT_FLAG_* */
    const ucs_settings_table_t *md_settings;  /* may be NULL */
    const uct_transport_t *const *transports; /* best first; ends with NULL */

    /* Fills up to max entries, and returns the total. NULL: one md, named like the component. */
    unsigned (*list_mds)(uct_md_resource_desc_t *list, unsigned max);
    ucs_status_t (*md_open)(uct_component_h component, const char *name, const void *settings,
                            uct_md_h *md_p);

    /* A packed key comes from a peer, at any alignment. NULL: there is nothing to do. */
    ucs_status_t (*rkey_unpack)(const void *buffer, uct_rkey_bundle_t *bundle);
    void (*rkey_release)(const uct_rkey_bundle_t *bundle);

    /* See uct_ext_explain_port(). Only the component of the RDMA module has this. */
    bool (*explain_port)(const char *port, uct_port_fault_t *fault);
};

/*
 * Fills in an md for host memory with the given UCT_MD_FLAG_* flags. With UCT_MD_FLAG_RKEY_PTR an
 * unpacked key is what must be added to a remote address to get a local one.
 */
void uct_md_init(uct_md_h md, uct_component_h component, const uct_md_ops_t *ops, uint64_t flags);

/* Allocates an md that has no state of its own. */
ucs_status_t uct_md_new(uct_component_h component, const uct_md_ops_t *ops, uint64_t flags,
                        uct_md_h *md_p);

ucs_status_t uct_resource_add(uct_tl_resource_desc_t **list, unsigned *count, const char *transport,
                              const char *device, uct_device_type_t type,
                              ucs_sys_device_t sys_device);

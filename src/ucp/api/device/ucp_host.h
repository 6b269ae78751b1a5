/*
 * The host's half of communication that GPU code starts by itself: it prepares the lists of buffers
 * and the counters that a kernel uses. No transport here can be driven from a GPU, so the calls
 * that return a status return UCS_ERR_UNSUPPORTED; they exist so that programs which probe for it
 * link.
 */
#ifndef UCP_HOST_H_
#define UCP_HOST_H_

#include <ucp/api/ucp_def.h>

#include <ucs/sys/compiler_def.h>
#include <ucs/type/status.h>

#include <sys/types.h>

BEGIN_C_DECLS

/* ---- Lists of buffers ---- */

enum ucp_device_mem_list_elem_field {
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_MEMH = UCS_BIT(0),
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_RKEY = UCS_BIT(1),
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_LOCAL_ADDR = UCS_BIT(2),
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_REMOTE_ADDR = UCS_BIT(3),
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_LENGTH = UCS_BIT(4),
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_EP = UCS_BIT(5)
};

/* A local buffer has `memh` and `local_addr`; a remote one `remote_addr`, `rkey` and `ep`. */
typedef struct ucp_device_mem_list_elem {
    uint64_t field_mask;
    ucp_mem_h memh;
    void *local_addr;
    size_t length;
    uint64_t remote_addr;
    ucp_rkey_h rkey;
    ucp_ep_h ep;
} ucp_device_mem_list_elem_t;

enum ucp_device_mem_list_params_field {
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENTS = UCS_BIT(0),
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENT_SIZE = UCS_BIT(1),
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_NUM_ELEMENTS = UCS_BIT(2),
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_WORKER = UCS_BIT(3)
};

typedef struct ucp_device_mem_list_params {
    uint64_t field_mask;
    size_t element_size; /* sizeof(ucp_device_mem_list_elem_t), as the caller was compiled */
    size_t num_elements;
    ucp_worker_h worker;
    const ucp_device_mem_list_elem_t *elements;
} ucp_device_mem_list_params_t;

/* Build a list in GPU memory. The caller frees it with ucp_device_mem_list_release(). */
ucs_status_t ucp_device_local_mem_list_create(const ucp_device_mem_list_params_t *params,
                                              ucp_device_local_mem_list_h *mem_list_h);
ucs_status_t ucp_device_remote_mem_list_create(const ucp_device_mem_list_params_t *params,
                                               ucp_device_remote_mem_list_h *mem_list_h);

/* These take a list of either kind. Its length is its number of elements. */
uint32_t ucp_device_get_mem_list_length(const void *mem_list_h);
void ucp_device_mem_list_release(void *mem_list_h);

/* ---- Counters that a peer's GPU increments ---- */

enum ucp_device_counter_params_field {
    UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE = UCS_BIT(0),
    UCP_DEVICE_COUNTER_PARAMS_FIELD_MEMH = UCS_BIT(1)
};

/* Either member spares finding out what memory the counter is in. */
typedef struct ucp_device_counter_params {
    uint64_t field_mask;
    ucs_memory_type_t mem_type;
    ucp_mem_h memh;
} ucp_device_counter_params_t;

/* Zero or read a counter: the caller's memory, of the context's device_counter_size. */
ucs_status_t ucp_device_counter_init(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                     void *counter_ptr);
uint64_t ucp_device_counter_read(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                 void *counter_ptr);

END_C_DECLS

#endif

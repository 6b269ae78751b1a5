/* The devices, and what they say of themselves: ConnectX-5 adapters with one EDR port each. */
#include "command.h"
#include "fabric.h"

#include <sys/param.h>

#define MAX_OBJECTS (1 << 18)
#define MAX_SGES    30

struct model_device model_devices[MODEL_MAX_DEVICES] = {{.index = 0}, {.index = 1}, {.index = 2},
                                                        {.index = 3}, {.index = 4}, {.index = 5}};

bool model_device_has_gid(const struct model_device *device, const uint8_t *gid)
{
    const uint64_t own[2] = {htobe64(MODEL_GID_PREFIX), htobe64(device->guid)};

    return memcmp(gid, own, sizeof(own)) == 0;
}

int model_query_device(const struct model_command *command)
{
    const uint64_t guid = htobe64(command->context->device->guid);
    const uint64_t most = model_setting("MLX5_MODEL_STATED_QUEUE_LIMIT", UINT64_MAX);

    *(struct ib_uverbs_query_device_resp *)command->response = (struct ib_uverbs_query_device_resp){
        .fw_ver = 16ull << 32 | 35 << 16,
        .node_guid = guid,
        .sys_image_guid = guid,
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~0xfffull,
        .vendor_id = 0x02c9,
        .vendor_part_id = 0x1017,
        .max_qp = MAX_OBJECTS,
        .max_qp_wr = MIN(MODEL_MAX_QUEUE, most),
        .device_cap_flags =
            IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN,
        .max_sge = MAX_SGES,
        .max_sge_rd = MAX_SGES,
        .max_cq = MAX_OBJECTS,
        .max_cqe = MIN(MODEL_MAX_CQES - 1, most),
        .max_mr = MAX_OBJECTS,
        .max_pd = MAX_OBJECTS,
        .max_qp_rd_atom = MODEL_MAX_READS,
        .max_res_rd_atom = MODEL_MAX_READS * MAX_OBJECTS,
        .max_qp_init_rd_atom = MODEL_MAX_READS,
        .atomic_cap = command->context->atomics,
        .max_ah = INT32_MAX,
        .max_srq = MAX_OBJECTS,
        .max_srq_wr = MIN(MODEL_MAX_QUEUE - 1, most),
        .max_srq_sge = MODEL_MAX_RECV_WQE / MODEL_SEGMENT - 1,
        .max_pkeys = 1,
        .local_ca_ack_delay = 16,
        .phys_port_cnt = 1,
    };
    return 0;
}

int model_query_port(const struct model_command *command)
{
    enum {
        WIDTH_4X = 2,
        SPEED_EDR = 32,
        PHYSICAL_POLLING = 2,
        PHYSICAL_UP = 5
    };
    const struct ib_uverbs_query_port *request = command->request;
    const struct model_device *device = command->context->device;

    if (request->port_num != 1) {
        return EINVAL;
    }

    *(struct ib_uverbs_query_port_resp *)command->response = (struct ib_uverbs_query_port_resp){
        .max_msg_sz = MODEL_MAX_MESSAGE,
        .gid_tbl_len = 1,
        .pkey_tbl_len = 1,
        .lid = model_fabric_lid(device),
        .sm_lid = 1,
        .state = device->port_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .max_vl_num = 4,
        .subnet_timeout = 18,
        .active_width = WIDTH_4X,
        .active_speed = SPEED_EDR,
        .phys_state = device->port_down ? PHYSICAL_POLLING : PHYSICAL_UP,
        .link_layer = IBV_LINK_LAYER_INFINIBAND,
    };
    return 0;
}

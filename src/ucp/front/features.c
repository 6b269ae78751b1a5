/* The constant tables through which the lower layers call the higher ones. */
#include <ucp/front/front.h>

#include <ucp/am/am.h>
#include <ucp/connect/connect.h>
#include <ucp/proto/rndv.h>
#include <ucp/rma/rma.h>
#include <ucp/stream/stream.h>
#include <ucp/tag/tag.h>

const ucp_feature_t *const ucp_features[UCP_SLOT_COUNT] = {
    [UCP_SLOT_CHANNEL] = &ucp_channel_feature, [UCP_SLOT_FLOW] = &ucp_flow_feature,
    [UCP_SLOT_RNDV] = &ucp_rndv_feature,       [UCP_SLOT_TAG] = &ucp_tag_feature,
    [UCP_SLOT_AM] = &ucp_am_feature,           [UCP_SLOT_STREAM] = &ucp_stream_feature,
    [UCP_SLOT_RMA] = &ucp_rma_feature,         [UCP_SLOT_CONNECT] = &ucp_connect_feature};

#define UCP_PROTO_DECLARE(id, kind, estimate, steps, ...) extern const ucp_protocol_t steps;
#define UCP_PROTO_STEPS(id, kind, estimate, steps, ...)   &(steps),

UCP_PROTOCOLS(UCP_PROTO_DECLARE)

const ucp_protocol_t *const ucp_protocols[UCP_PROTO_COUNT] = {NULL, UCP_PROTOCOLS(UCP_PROTO_STEPS)};

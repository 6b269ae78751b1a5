/* Made-up lanes, which resemble the real ones but do not follow their constants. */
#pragma once

#include <ucp/model/model.h>

inline ucp_lane_model_t lane(double overhead, double latency, double bandwidth)
{
    ucp_lane_model_t lane = {};
    lane.overhead = overhead;
    lane.latency = latency;
    lane.bandwidth = bandwidth;
    return lane;
}

inline ucp_lane_model_t &bulk(ucp_model_t &model)
{
    return model.lanes[model.bulk];
}

inline ucp_model_t with_defaults(const ucp_lane_model_t &ordered)
{
    ucp_model_t model = {};
    model.ordered = ordered;
    model.bulk = UCP_NO_LANE;
    model.copy_bandwidth = 10e9;
    model.share_speedup = 1.8;
    model.rndv_overhead = 50e-9;
    model.max_rndv_rails = model.max_rma_rails = 2;
    model.copy_threshold = model.zcopy_threshold = model.rndv_threshold = UCS_SIZE_AUTO;
    return model;
}

inline ucp_model_t shared_memory()
{
    ucp_lane_model_t ring = lane(15e-9, 80e-9, 8e9), kernel = lane(700e-9, 0, 8e9);
    ring.copies_by_cpu = kernel.copies_by_cpu = true;
    ring.am = {8192, 8192, 0, 0};
    kernel.put = kernel.get = {0, 0, 1 << 30, 0};

    ucp_model_t model = with_defaults(ring);
    model.lanes[1] = kernel;
    model.bulk = 1;
    model.rails = 2;
    model.can_share_copy = true;
    return model;
}

inline ucp_model_t nic()
{
    ucp_lane_model_t port = lane(50e-9, 1e-6, 12e9);
    port.registration = port.first_registration = {20e-6, 0.05e-9};
    port.am = {200, 8192, 0, 0};
    port.put = {200, 8192, 1 << 30, 0};
    port.get = {0, 8192, 1 << 30, 0};

    ucp_model_t model = with_defaults(port);
    model.bulk = 0;
    model.rails = 1;
    return model;
}

inline ucp_model_t nic_with_cache()
{
    ucp_model_t model = nic();
    model.lanes[0].registration = {50e-9, 0};
    return model;
}

inline ucp_model_t byte_stream()
{
    ucp_lane_model_t socket = lane(3e-6, 2e-6, 1e9);
    socket.am = {0, 32768, SIZE_MAX, 0};
    return with_defaults(socket);
}

inline ucp_model_t with_second_rail(ucp_model_t model, double speed = 1)
{
    model.lanes[1] = model.lanes[0];
    model.lanes[1].bandwidth *= speed;
    model.rails = 3;
    return model;
}

/* The performance model on made-up lanes. It is private, so this is a program of its own. */
#include <ucp/proto/model.h>

#include <ucs/sys/sys.h>

#include <gtest/gtest.h>

#include <cmath>
#include <random>

static ucp_model_t with_defaults()
{
    ucp_model_t model = {};
    model.copy_bandwidth = 10e9;
    model.copy_threshold = model.zcopy_threshold = model.rndv_threshold = UCS_SIZE_AUTO;
    return model;
}

static ucp_model_t shared_memory()
{
    ucp_model_t model = with_defaults();
    model.ordered = {15e-9, 80e-9, 8e9, {}, true, {8192, 8192, 0}, {}, {}};
    model.bulk = {700e-9, 0, 8e9, {}, true, {}, {0, 0, 1 << 30}, {0, 0, 1 << 30}};
    model.can_share_copy = true;
    return model;
}

static ucp_model_t nic()
{
    ucp_model_t model = with_defaults();
    model.ordered = {50e-9,
                     1e-6,
                     12e9,
                     {20e-6, 0.05e-9},
                     false,
                     {200, 8192, 0},
                     {200, 8192, 1 << 30},
                     {0, 8192, 1 << 30}};
    model.bulk = model.ordered;
    return model;
}

static ucp_model_t byte_stream()
{
    ucp_model_t model = with_defaults();
    model.ordered = {3e-6, 2e-6, 4e9, {}, false, {0, 32768, SIZE_MAX}, {}, {}};
    return model;
}

static ucp_proto_table_t table_of(const ucp_model_t &model,
                                  ucp_operation_t operation = UCP_OPERATION_SEND,
                                  ucp_buffer_kind_t buffer = UCP_BUFFER_CONTIGUOUS)
{
    ucp_select_key_t key = {operation, buffer, UCS_MEMORY_TYPE_HOST};
    ucp_proto_table_t table;
    ucp_model_tabulate(&model, &key, &table);
    return table;
}

/* The first size whose protocol has the property, or SIZE_MAX. */
static size_t first_size(const ucp_proto_table_t &table, bool (*has)(ucp_proto_t))
{
    size_t start = 0;
    for (const auto &range : table.ranges) {
        if (has(range.proto)) {
            return start;
        }
        if (range.max == SIZE_MAX) {
            break;
        }
        start = range.max + 1;
    }
    return SIZE_MAX;
}

static size_t rndv_start(const ucp_model_t &model)
{
    return first_size(table_of(model), ucp_proto_is_rndv);
}

static size_t rdma_start(const ucp_model_t &model)
{
    return first_size(table_of(model), ucp_proto_uses_bulk);
}

static ucp_proto_t for_large(const ucp_model_t &model,
                             ucp_buffer_kind_t buffer = UCP_BUFFER_CONTIGUOUS)
{
    ucp_proto_table_t table = table_of(model, UCP_OPERATION_SEND, buffer);
    return ucp_proto_lookup(&table, 16 << 20);
}

static double fastest(const ucp_model_t &model, const ucp_select_key_t &key, size_t size,
                      ucp_proto_t only = UCP_PROTO_COUNT)
{
    double best = INFINITY;
    for (int each = 0; each < UCP_PROTO_COUNT; each++) {
        ucp_estimate_t estimate = ucp_model_estimate(&model, &key, static_cast<ucp_proto_t>(each));
        if ((only == UCP_PROTO_COUNT || each == only) && estimate.refusal == nullptr &&
            size >= estimate.min && size <= estimate.max) {
            best = std::min(best, ucs_linear_func_apply(estimate.time, size));
        }
    }
    return best;
}

TEST(Model, TableIsTheLowerEnvelopeOfTheEstimates)
{
    std::mt19937 random(1);
    auto factor = [&] { return std::exp2(std::uniform_real_distribution<>(-4, 4)(random)); };

    for (int round = 0; round < 1500; round++) {
        ucp_model_t model = round % 3 == 0   ? nic()
                            : round % 3 == 1 ? shared_memory()
                                             : byte_stream();
        for (ucp_lane_model_t *lane : {&model.ordered, &model.bulk}) {
            lane->overhead *= factor();
            lane->latency *= factor();
            lane->bandwidth *= factor();
            lane->registration = {lane->registration.c * factor(), lane->registration.m * factor()};
        }
        ucp_select_key_t key = {static_cast<ucp_operation_t>(random() % UCP_OPERATION_COUNT),
                                static_cast<ucp_buffer_kind_t>(random() % UCP_BUFFER_KINDS),
                                UCS_MEMORY_TYPE_HOST};
        ucp_proto_table_t table = table_of(model, key.operation, key.buffer);

        std::vector<size_t> sizes = {0};
        for (int i = 0; table.ranges[i].max != SIZE_MAX; i++) {
            sizes.insert(sizes.end(), {table.ranges[i].max, table.ranges[i].max + 1});
        }
        for (int i = 0; i < 30; i++) {
            sizes.push_back(std::exp2(std::uniform_real_distribution<>(0, 36)(random)));
        }
        for (size_t size : sizes) {
            double best = fastest(model, key, size);
            ASSERT_LT(best, INFINITY) << "round " << round << ", size " << size;
            ASSERT_DOUBLE_EQ(best, fastest(model, key, size, ucp_proto_lookup(&table, size)))
                << "round " << round << ", size " << size;
        }
    }
}

TEST(Model, EachKindOfLaneGetsItsOwnWayWithLargeMessages)
{
    EXPECT_EQ(UCP_PROTO_RNDV_BOTH, for_large(shared_memory()));
    EXPECT_EQ(UCP_PROTO_RNDV_GET, for_large(nic()));
    EXPECT_EQ(UCP_PROTO_RNDV_MESSAGE, for_large(byte_stream()));
    EXPECT_EQ(UCP_PROTO_RNDV_MESSAGE, for_large(nic(), UCP_BUFFER_SCATTERED));
}

TEST(Model, ThresholdsFollowTheLanes)
{
    ucp_model_t far = byte_stream(), costly = nic(), slow_copy = nic(),
                slow_kernel = shared_memory();
    far.ordered.latency *= 10;
    costly.bulk.registration.c *= 4;
    slow_copy.copy_bandwidth /= 4;
    slow_kernel.bulk.overhead *= 4;

    EXPECT_GT(rndv_start(far), rndv_start(byte_stream()));
    EXPECT_GT(rdma_start(costly), rdma_start(nic()));
    EXPECT_LT(rdma_start(slow_copy), rdma_start(nic()));
    EXPECT_GT(rdma_start(slow_kernel), rdma_start(shared_memory()));
}

TEST(Model, RegisteredBufferGoesZeroCopySooner)
{
    auto zcopy_start = [](ucp_buffer_kind_t buffer) {
        return first_size(table_of(nic(), UCP_OPERATION_PUT, buffer),
                          [](ucp_proto_t proto) { return proto == UCP_PROTO_RMA_ZCOPY; });
    };
    EXPECT_LT(zcopy_start(UCP_BUFFER_REGISTERED) * 10, zcopy_start(UCP_BUFFER_CONTIGUOUS));
    EXPECT_LT(zcopy_start(UCP_BUFFER_CONTIGUOUS), SIZE_MAX);
}

TEST(Model, OverridesHoldToTheByte)
{
    ucp_model_t model = shared_memory();
    for (size_t threshold : {size_t{0}, size_t{1}, size_t{777}, size_t{3} << 30, UCS_SIZE_INF}) {
        model.rndv_threshold = threshold;
        EXPECT_EQ(threshold, rndv_start(model));
    }

    model.copy_threshold = 100;
    EXPECT_EQ(100U, first_size(table_of(model),
                               [](ucp_proto_t proto) { return proto != UCP_PROTO_SHORT; }));
}

TEST(Model, OverrideNeverForbidsTheOnlyWay)
{
    ucp_model_t model = byte_stream();
    model.scheme = UCP_SCHEME_GET;
    EXPECT_EQ(UCP_PROTO_RNDV_MESSAGE, for_large(model));

    model = shared_memory();
    model.scheme = UCP_SCHEME_PUT;
    EXPECT_EQ(UCP_PROTO_RNDV_PUT, for_large(model));

    model.rndv_threshold = UCS_SIZE_INF;
    ucp_proto_table_t sync = table_of(model, UCP_OPERATION_SEND_SYNC);
    EXPECT_TRUE(ucp_proto_is_rndv(ucp_proto_lookup(&sync, 1 << 20)));
}

TEST(Model, OtherMemoryIsRefusedWithAReason)
{
    ucp_model_t model = nic();
    ucp_select_key_t key = {UCP_OPERATION_SEND, UCP_BUFFER_CONTIGUOUS, UCS_MEMORY_TYPE_CUDA};
    EXPECT_EQ(UCP_PROTO_NONE, ucp_model_choose(&model, &key, 8));
    EXPECT_STREQ("it moves only host memory",
                 ucp_model_estimate(&model, &key, UCP_PROTO_COPY).refusal);
}

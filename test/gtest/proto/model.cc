/* The performance model on made-up lanes. It is private, so this is a program of its own. */
#include "lanes.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

static const ucp_select_key_t SEND = ucp_usual_key(UCP_OPERATION_SEND);
static const ucp_select_key_t PUT = ucp_usual_key(UCP_OPERATION_PUT);

static ucp_select_key_t as(ucp_select_key_t key, ucp_pattern_t pattern)
{
    key.pattern = pattern;
    return key;
}

static ucp_select_key_t as(ucp_select_key_t key, ucp_buffer_kind_t buffer)
{
    key.buffer = buffer;
    return key;
}

static ucp_proto_table_t table_of(const ucp_model_t &model, const ucp_select_key_t &key = SEND)
{
    ucp_proto_table_t table;
    ucp_model_tabulate(&model, &key, UINT_MAX, &table);
    return table;
}

/* The first size whose protocol is from first to last, or SIZE_MAX. */
static size_t first_size(const ucp_proto_table_t &table, ucp_proto_t first, ucp_proto_t last)
{
    size_t start = 0;
    for (const auto &range : table.ranges) {
        if (range.proto >= first && range.proto <= last) {
            return start;
        }
        if (range.max == SIZE_MAX) {
            break;
        }
        start = range.max + 1;
    }
    return SIZE_MAX;
}

static size_t rndv_start(const ucp_model_t &model, const ucp_select_key_t &key = SEND)
{
    return first_size(table_of(model, key), UCP_PROTO_RNDV_MESSAGE, UCP_PROTO_RNDV_BOTH);
}

static size_t zcopy_start(const ucp_model_t &model, const ucp_select_key_t &key = SEND)
{
    ucp_proto_table_t table = table_of(model, key);
    return std::min(first_size(table, UCP_PROTO_RNDV_GET, UCP_PROTO_RNDV_BOTH),
                    first_size(table, UCP_PROTO_RMA_ZCOPY, UCP_PROTO_RMA_ZCOPY));
}

static ucp_proto_t chosen(const ucp_model_t &model, size_t size, const ucp_select_key_t &key = SEND)
{
    ucp_proto_table_t table = table_of(model, key);
    return ucp_proto_lookup(&table, size);
}

static double time_of(const ucp_model_t &model, ucp_proto_t proto, size_t size,
                      const ucp_select_key_t &key = SEND)
{
    ucp_estimate_t estimate = ucp_model_estimate(&model, &key, proto, size);
    EXPECT_STREQ(nullptr, estimate.refusal);
    return ucs_linear_func_apply(estimate.time, size);
}

static double score(const ucp_model_t &model, const ucp_select_key_t &key, int proto, size_t size)
{
    ucp_estimate_t estimate = ucp_model_estimate(&model, &key, ucp_proto_t(proto), size);
    return estimate.refusal != nullptr ? INFINITY
                                       : ucs_linear_func_apply(ucp_estimate_score(&estimate), size);
}

/* The model points to the curves, one for each of its two lanes. */
static ucp_model_t random_model(std::mt19937 &random, ucs_curve_t *curves)
{
    auto factor = [&] { return std::exp2(std::uniform_real_distribution<>(-3, 3)(random)); };
    const ucp_model_t kinds[] = {nic(),
                                 nic_with_cache(),
                                 shared_memory(),
                                 byte_stream(),
                                 with_second_rail(nic_with_cache()),
                                 with_second_rail(byte_stream())};
    ucp_model_t model = kinds[random() % std::size(kinds)];

    for (ucp_lane_model_t *lane : {&model.lanes[0], &model.lanes[1]}) {
        lane->overhead *= factor();
        lane->latency *= factor();
        lane->bandwidth *= factor();
        lane->distance = lane->copies_by_cpu ? 0 : 100e-9 * factor();
        lane->registration = {lane->registration.c * factor(), lane->registration.m * factor()};
        lane->get.min_zcopy = random() % 4 == 0 ? random() % 100000 : 0;
        if (lane->copies_by_cpu) {
            ucs_curve_point_t point = {0, 0};
            curves->count = 1 + random() % 6;
            for (unsigned i = 0; i < curves->count; i++) {
                size_t more = 1 + random() % (4096 << 2 * i);
                point = {point.size + more, point.time + 1e-10 * more * std::sqrt(factor())};
                curves->points[i] = point;
            }
            lane->times = curves++;
        }
    }
    if (model.bulk != UCP_NO_LANE) {
        bool is_second = model.rails == 2 ||
                         (model.rails == 3 && model.lanes[1].bandwidth > model.lanes[0].bandwidth);
        model.bulk = is_second;
    }
    return model;
}

TEST(Model, TableIsTheLowerEnvelopeOfTheEstimates)
{
    std::mt19937 random(1);

    for (int round = 0; round < 3000; round++) {
        ucs_curve_t curves[2];
        ucp_model_t model = random_model(random, curves);
        ucp_select_key_t key = {ucp_operation_t(random() % UCP_OPERATION_COUNT),
                                ucp_buffer_kind_t(random() % UCP_BUFFER_KINDS),
                                ucp_pattern_t(random() % UCP_PATTERN_COUNT), UCS_MEMORY_TYPE_HOST};
        ucp_proto_table_t table = table_of(model, key);

        std::vector<size_t> sizes = {0};
        for (int i = 0; table.ranges[i].max != SIZE_MAX; i++) {
            sizes.insert(sizes.end(), {table.ranges[i].max, table.ranges[i].max + 1});
        }
        for (int i = 0; i < 30; i++) {
            sizes.push_back(std::exp2(std::uniform_real_distribution<>(0, 36)(random)));
        }
        for (size_t size : sizes) {
            double best = INFINITY;
            for (int proto = 0; proto < UCP_PROTO_COUNT; proto++) {
                best = std::min(best, score(model, key, proto, size));
            }
            ASSERT_TRUE(best > 0 && best < INFINITY) << "round " << round << ", size " << size;
            ASSERT_NEAR(best, score(model, key, ucp_proto_lookup(&table, size), size), best * 1e-9)
                << "round " << round << ", size " << size;
        }
    }
}

TEST(Model, EachKindOfLaneGetsItsOwnProtocolForLargeMessages)
{
    for (auto pattern : {UCP_PATTERN_SINGLE, UCP_PATTERN_STREAM, UCP_PATTERN_FAST}) {
        ucp_select_key_t key = as(SEND, pattern);
        EXPECT_EQ(UCP_PROTO_RNDV_BOTH, chosen(shared_memory(), 16 << 20, key));
        EXPECT_EQ(UCP_PROTO_RNDV_GET, chosen(nic(), 16 << 20, key));
        EXPECT_EQ(UCP_PROTO_RNDV_MESSAGE, chosen(byte_stream(), 16 << 20, key));
        EXPECT_EQ(UCP_PROTO_RNDV_MESSAGE, chosen(nic(), 16 << 20, as(key, UCP_BUFFER_SCATTERED)));
    }
}

TEST(Model, PartsAreWhatTheLanesCost)
{
    ucp_model_t model = nic();
    model.ordered.distance = 200e-9;
    const size_t size = 1200000;
    ucp_estimate_t get = ucp_model_estimate(&model, &SEND, UCP_PROTO_RNDV_GET, size);
    auto part = [&](int which) { return ucs_linear_func_apply(get.parts[which], size); };

    EXPECT_DOUBLE_EQ(3e-6, part(UCP_PART_LATENCY)); /* the RTS, the read and its answer */
    EXPECT_DOUBLE_EQ(600e-9, part(UCP_PART_DISTANCE));
    EXPECT_DOUBLE_EQ(100e-6, part(UCP_PART_WIRE));
    EXPECT_DOUBLE_EQ(2 * 80e-6, part(UCP_PART_REGISTRATION));
    EXPECT_EQ(0, part(UCP_PART_COPY));

    double sum = 0;
    for (int each = 0; each < UCP_PART_RISK; each++) {
        sum += part(each);
    }
    EXPECT_NEAR(sum, ucs_linear_func_apply(get.time, size), 1e-12);
}

TEST(Model, ThresholdsFollowTheLanes)
{
    ucp_model_t far = byte_stream(), costly = nic(), slow_copy = nic(),
                slow_kernel = shared_memory(), fast_kernel = shared_memory(),
                poor_sharing = shared_memory(), slow_rndv = shared_memory();
    far.ordered.latency *= 10;
    bulk(costly).registration.c *= 4;
    slow_copy.copy_bandwidth /= 4;
    bulk(slow_kernel).overhead *= 4;
    bulk(fast_kernel).bandwidth *= 2;
    poor_sharing.share_speedup = 1.2;
    slow_rndv.rndv_overhead *= 10;

    EXPECT_GT(rndv_start(far), rndv_start(byte_stream()));
    EXPECT_GT(rndv_start(slow_rndv), rndv_start(shared_memory()));
    EXPECT_GT(zcopy_start(costly), zcopy_start(nic()));
    EXPECT_LT(zcopy_start(slow_copy), zcopy_start(nic()));
    EXPECT_LT(zcopy_start(nic_with_cache()) * 4, zcopy_start(nic()));
    EXPECT_GT(zcopy_start(slow_kernel), zcopy_start(shared_memory()));
    EXPECT_LT(zcopy_start(fast_kernel), zcopy_start(shared_memory()));
    EXPECT_GE(zcopy_start(poor_sharing), zcopy_start(shared_memory()));
}

TEST(Model, DistanceToTheDevicePutsOffRendezvous)
{
    ucp_model_t far = nic();
    far.ordered.distance = 300e-9;
    EXPECT_GT(zcopy_start(far), zcopy_start(nic()));
}

TEST(Model, SecondRailBringsRendezvousForwardAndStripesByBandwidth)
{
    EXPECT_LT(rndv_start(with_second_rail(byte_stream())), rndv_start(byte_stream()) / 4);

    const size_t size = 64 << 20;
    ucp_model_t one = nic_with_cache(), two = with_second_rail(one, 0.5);
    EXPECT_NEAR(
        1.5, time_of(one, UCP_PROTO_RNDV_GET, size) / time_of(two, UCP_PROTO_RNDV_GET, size), 0.01);
    EXPECT_NEAR(size * 2 / 3.0, ucp_model_stripe_end(&two, 3, 0, size), 4096);
    EXPECT_EQ(1, ucp_model_choose_rails(&two, 3, true, 10000));

    two.max_rndv_rails = 1;
    EXPECT_EQ(time_of(one, UCP_PROTO_RNDV_GET, size), time_of(two, UCP_PROTO_RNDV_GET, size));
}

TEST(Model, NoTransferOrStripeIsBelowTheMinimumFragment)
{
    const size_t least = 1 << 20;
    ucp_model_t model = nic_with_cache();
    bulk(model).get.min_zcopy = bulk(model).put.min_zcopy = least;
    EXPECT_EQ(least, zcopy_start(model));
    EXPECT_EQ(least, zcopy_start(model, PUT));

    model = with_second_rail(model, 0.5);
    EXPECT_EQ(1, ucp_model_choose_rails(&model, 3, true, 3 * least - 1));
    EXPECT_EQ(3, ucp_model_choose_rails(&model, 3, true, 4 * least));
}

TEST(Model, InAPipelineOnlyTheSlowestStageCounts)
{
    ucp_model_t slow_wire = nic();
    slow_wire.ordered.bandwidth = 1e9;
    EXPECT_NEAR(1, time_of(slow_wire, UCP_PROTO_FRAGMENTS, 1e9), 0.01);
    EXPECT_NEAR(0.2, time_of(nic(), UCP_PROTO_FRAGMENTS, 1e9), 0.01);
}

TEST(Model, CopiesFollowTheirCurveAtTheLanesBandwidth)
{
    constexpr size_t K = 512 << 10;
    const ucs_curve_t times = {3, {{K, 1}, {2 * K, 3}, {3 * K, 7}}};
    ucp_model_t model = shared_memory();
    bulk(model).times = &times;
    auto copy_time = [&](size_t size) {
        return time_of(model, UCP_PROTO_RNDV_GET, size) - time_of(model, UCP_PROTO_RNDV_GET, 0);
    };

    for (auto [size, units] : {std::pair{K / 2, 0.5}, {K, 1}, {3 * K / 2, 2}, {5 * K, 15}}) {
        EXPECT_NEAR(units * K / 8e9, copy_time(size), 1e-12) << size;
    }
}

TEST(Model, SendThatCanBeMeasuredIsARendezvous)
{
    ucp_model_t model = shared_memory();
    bulk(model).overhead = 20e-6;
    model.ordered.latency = 500e-9;

    EXPECT_EQ(UCP_PROTO_FRAGMENTS, chosen(model, 32 << 10));
    model.adapts = true;
    EXPECT_EQ(UCP_PROTO_FRAGMENTS, chosen(model, (32 << 10) - 1));
    EXPECT_EQ(UCP_PROTO_RNDV_MESSAGE, chosen(model, 32 << 10));
    EXPECT_EQ(UCP_PROTO_FRAGMENTS, chosen(model, 32 << 10, as(SEND, UCP_BUFFER_SCATTERED)));
}

TEST(Model, CheapKernelCallMakesAllPatternsMeasureSooner)
{
    ucp_model_t model = shared_memory();
    bulk(model).overhead = 2.4e-6;
    model.ordered.overhead = 45e-9;

    EXPECT_GT(rndv_start(model), 18 << 10);
    EXPECT_GT(rndv_start(model, as(SEND, UCP_PATTERN_STREAM)), 18 << 10);
    model.adapts = true;
    EXPECT_EQ(16 << 10, rndv_start(model));
    EXPECT_EQ(16 << 10, rndv_start(model, as(SEND, UCP_PATTERN_STREAM)));

    /* But what fits in one message stays eager. */
    const size_t fragmented = 9001;
    model.ordered.am.max_copy = 9000 + sizeof(uint64_t);
    bulk(model).overhead = 1.8e-6;
    EXPECT_EQ(fragmented, rndv_start(model));
    EXPECT_EQ(fragmented, rndv_start(model, as(SEND, UCP_PATTERN_STREAM)));
}

TEST(Model, StreamHidesLatency)
{
    ucp_model_t far = nic_with_cache();
    far.ordered.latency = 20e-6;
    ucp_select_key_t stream = as(SEND, UCP_PATTERN_STREAM);
    EXPECT_LT(time_of(far, UCP_PROTO_SHORT, 8, stream) * 4, time_of(far, UCP_PROTO_SHORT, 8));
    EXPECT_LT(zcopy_start(far, stream) * 2, zcopy_start(far));
}

TEST(Model, FastCompletionKeepsCopyingForLonger)
{
    ucp_model_t model = nic_with_cache();
    ucp_select_key_t fast = as(SEND, UCP_PATTERN_FAST);
    EXPECT_LT(time_of(model, UCP_PROTO_SHORT, 8, fast), model.ordered.latency);
    EXPECT_GT(rndv_start(model, fast), rndv_start(model));
    EXPECT_GT(rndv_start(shared_memory(), fast), rndv_start(shared_memory()));
    EXPECT_GT(zcopy_start(model, as(PUT, UCP_PATTERN_FAST)), zcopy_start(model, PUT));
}

TEST(Model, NicNeverWaitsForTheTargetsProgress)
{
    for (const ucp_model_t &model : {nic(), nic_with_cache()}) {
        for (auto operation : {UCP_OPERATION_PUT, UCP_OPERATION_GET}) {
            for (auto pattern : {UCP_PATTERN_SINGLE, UCP_PATTERN_STREAM, UCP_PATTERN_FAST}) {
                EXPECT_EQ(SIZE_MAX,
                          first_size(table_of(model, as(ucp_usual_key(operation), pattern)),
                                     UCP_PROTO_NONE, UCP_PROTO_RMA_MESSAGE));
            }
        }
    }
}

TEST(Model, PutOrGetOnOneHostNeedsNoProgressEvenIfTheKernelIsSlow)
{
    ucp_model_t model = shared_memory();
    bulk(model).bandwidth /= 100;
    bulk(model).overhead *= 100;
    bulk(model).latency = 1e-3;
    for (auto operation : {UCP_OPERATION_PUT, UCP_OPERATION_GET}) {
        for (auto pattern : {UCP_PATTERN_SINGLE, UCP_PATTERN_STREAM, UCP_PATTERN_FAST}) {
            for (auto buffer : {UCP_BUFFER_CONTIGUOUS, UCP_BUFFER_SCATTERED}) {
                auto table = table_of(model, as(as(ucp_usual_key(operation), pattern), buffer));
                EXPECT_EQ(UCP_PROTO_RMA_ZCOPY, table.ranges[0].proto);
                EXPECT_EQ(SIZE_MAX, table.ranges[0].max);
            }
        }
    }
}

TEST(Model, RegisteredBufferGoesZeroCopySooner)
{
    EXPECT_LT(zcopy_start(nic(), as(PUT, UCP_BUFFER_REGISTERED)) * 10, zcopy_start(nic(), PUT));
    EXPECT_LT(zcopy_start(nic(), PUT), SIZE_MAX);
}

TEST(Model, OverridesHoldToTheByte)
{
    ucp_model_t model = shared_memory(), rdma = nic();
    for (size_t threshold : {size_t{0}, size_t{1}, size_t{777}, size_t{3} << 30, UCS_SIZE_INF}) {
        model.rndv_threshold = rdma.zcopy_threshold = threshold;
        EXPECT_EQ(threshold, rndv_start(model));
        EXPECT_EQ(threshold, zcopy_start(rdma, PUT));
    }

    model.copy_threshold = 100;
    EXPECT_EQ(100U, first_size(table_of(model), UCP_PROTO_COPY, UCP_PROTO_COUNT));
}

TEST(Model, OverrideNeverForbidsTheOnlyProtocol)
{
    ucp_model_t model = byte_stream();
    model.scheme = UCP_PROTO_RNDV_GET;
    EXPECT_EQ(UCP_PROTO_RNDV_MESSAGE, chosen(model, 16 << 20));

    model = shared_memory();
    model.scheme = UCP_PROTO_RNDV_PUT;
    EXPECT_EQ(UCP_PROTO_RNDV_PUT, chosen(model, 16 << 20));

    model.rndv_threshold = UCS_SIZE_INF;
    EXPECT_TRUE(ucp_proto_is_rndv(chosen(model, 1 << 20, ucp_usual_key(UCP_OPERATION_SEND_SYNC))));
}

TEST(Model, ForbiddenProtocolsLeaveAGapRatherThanBeUsed)
{
    ucp_model_t model = nic();
    model.forbidden[UCP_OPERATION_SEND] = ~(1 << UCP_PROTO_SHORT);
    EXPECT_EQ(UCP_PROTO_SHORT, chosen(model, 192));
    EXPECT_EQ(UCP_PROTO_NONE, chosen(model, 193));
    EXPECT_EQ(UCP_PROTO_RMA_SHORT, chosen(model, 8, PUT));
}

TEST(Model, OtherMemoryIsRefusedWithAReason)
{
    ucp_model_t model = nic();
    ucp_select_key_t key = SEND;
    ucp_choice_t choice;
    key.memory_type = UCS_MEMORY_TYPE_CUDA;
    EXPECT_EQ(UCP_PROTO_NONE, ucp_model_choose(&model, &key, 8, &choice));
    EXPECT_STREQ("it moves only host memory", choice.estimates[UCP_PROTO_COPY].refusal);
}

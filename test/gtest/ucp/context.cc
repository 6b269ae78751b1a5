/* Configuration, queries, the forms that clients parse, and the refusal of bad input. */
#include "harness.h"

#include <algorithm>
#include <ucp/api/device/ucp_host.h>
#include <unistd.h>

static Lines config_lines(const char *prefix, const Settings &settings = {},
                          int flags = UCS_CONFIG_PRINT_CONFIG)
{
    ucp_config_t *config;
    ok(ucp_config_read(prefix, nullptr, &config));
    for (const auto &[name, value] : settings) {
        ok(ucp_config_modify(config, name, value));
    }
    Lines lines = printed([&](FILE *stream) {
        ucp_config_print(config, stream, "A title", static_cast<ucs_config_print_flags_t>(flags));
    });
    ucp_config_release(config);
    return lines;
}

/* The value of a setting, under whatever prefix it is printed. */
static std::string value_of(const Lines &lines, const std::string &name)
{
    for (const std::string &line : lines) {
        size_t at = line.find("UCX_" + name + "=");
        if (at != std::string::npos) {
            return line.substr(line.find('=') + 1);
        }
    }
    give_up(name + " is not printed");
}

static ucs_status_t try_init(const Settings &settings, const Options &options = {})
{
    ucp_context_h context;
    ucs_status_t status = create_context(settings, options.context, &context);
    if (status == UCS_OK) {
        ucp_cleanup(context);
    }
    return status;
}

using Config = Ucp;

TEST_F(Config, PrintsOnlyAssignmentsUnlessAskedForMore)
{
    Lines lines = config_lines(nullptr, {{"TLS", "self,tcp"}, {"RNDV_THRESH", "inf"}});
    for (const std::string &line : lines) {
        size_t end = line.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
        EXPECT_TRUE(line.rfind("UCX_", 0) == 0 && end < line.size() && line[end] == '=') << line;
    }
    EXPECT_EQ("self,tcp", value_of(lines, "TLS"));
    EXPECT_EQ("lo", value_of(lines, "NET_DEVICES"));
    EXPECT_NE(std::string::npos, value_of(lines, "RNDV_THRESH").find("inf"));

    Lines documented = config_lines(
        nullptr, {}, UCS_CONFIG_PRINT_CONFIG | UCS_CONFIG_PRINT_HEADER | UCS_CONFIG_PRINT_DOC);
    EXPECT_GT(count_containing(documented, "A title"), 0U);
    EXPECT_GT(count_containing(documented, "#"), lines.size());
}

TEST_F(Config, PrefixedVariableOverridesThePlainOneAndModifyOverridesBoth)
{
    ScopedEnv plain("UCX_TLS", "tcp"), scheme("UCX_RNDV_SCHEME", "put_zcopy");
    ScopedEnv prefixed("MPI_UCX_TLS", "self");
    EXPECT_EQ("tcp", value_of(config_lines(nullptr), "TLS"));
    EXPECT_EQ("tcp", value_of(config_lines("OSHMEM"), "TLS"));
    EXPECT_EQ("self", value_of(config_lines("MPI"), "TLS"));
    EXPECT_EQ("put_zcopy", value_of(config_lines("MPI"), "RNDV_SCHEME"));
    EXPECT_EQ("posix", value_of(config_lines("MPI", {{"TLS", "posix"}}), "TLS"));
}

TEST_F(Config, AcceptsWhatUccInsistsOn)
{
    ok(try_init({{"TLS", "self"}, {"NET_DEVICES", "lo"}, {"MEMTYPE_COPY_ENABLE", "n"}}));
}

TEST_F(Config, ProtocolInfoMayBeAWordOrAPattern)
{
    for (const char *value : {"used", "*tag*"}) {
        EXPECT_EQ(value, value_of(config_lines(nullptr, {{"PROTO_INFO", value}}), "PROTO_INFO"));
    }
}

TEST_F(Config, SurvivesWhatNixlTries)
{
    const Settings tries = {{"RNDV_THRESH", "inf"},
                            {"MAX_RMA_RAILS", "2"},
                            {"IB_PCI_RELAXED_ORDERING", "try"},
                            {"RC_FENCE", "none"},
                            {"RC_GDA_NUM_CHANNELS", "4"},
                            {"MAX_HCA_PER_GPU", "auto"},
                            {"RNDV_PIPELINE_ERROR_HANDLING", "y"},
                            {"ADDRESS_VERSION", "v2"},
                            {"MAX_COMPONENT_MDS", "32"}};
    Transport tuned = transport("tcp");
    logged([&] {
        ucp_config_t *config;
        ok(ucp_config_read(nullptr, nullptr, &config));
        for (const auto &setting : tries) {
            if (ucp_config_modify(config, setting.first, setting.second) == UCS_OK) {
                tuned.settings.push_back(setting);
            }
        }
        ucp_config_release(config);
        Node &node = add_node(tuned);
        transfer(node.connect(node), node, MiB);
        remove_nodes();
    });
    EXPECT_STREQ("RNDV_THRESH", tuned.settings.at(2).first);
}

TEST_F(Config, EnvironmentAppliesWhenNoneIsGiven)
{
    ScopedEnv tls("UCX_TLS", "tcp");
    ucp_context_h context;
    Options options;
    ok(ucp_init(&options.context, nullptr, &context));
    Lines info = printed([&](FILE *stream) { ucp_context_print_info(context, stream); });
    ucp_cleanup(context);
    EXPECT_EQ(1U, count_containing(info, " resource ")) << joined(info);
    EXPECT_EQ(1U, count_containing(info, "-- tcp/lo")) << joined(info);
}

TEST_F(Config, RendezvousThresholdDecidesWhetherASendNeedsItsReceiver)
{
    for (const char *threshold : {"1k", "inf"}) {
        Transport forced = transport("cma");
        forced.settings.emplace_back("RNDV_THRESH", threshold);
        Node &from = add_node(forced), &to = add_node(forced);
        bool eager = threshold[0] == 'i';
        Bytes sent = pattern(eager ? MiB : 2 * KiB, 1), got = blank(sent.size());
        Op send;
        send.send(from.connect(to), sent);
        probe(to);
        eager ? until([&] { return send.done(); }) : settle();
        EXPECT_EQ(eager, send.done());
        Op().recv(to, got).finish();
        send.finish();
        same(sent, got);
    }
}

using Query = Ucp;

TEST_F(Query, LibraryIsVersion1_22AndFullyThreaded)
{
    unsigned major, minor, release;
    ucp_get_version(&major, &minor, &release);
    EXPECT_EQ(12200U, major * 10000 + minor * 100 + release);
    EXPECT_STREQ("1.22.0", ucp_get_version_string());
    auto attr = masked<ucp_lib_attr_t>(UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL);
    ok(ucp_lib_query(&attr));
    EXPECT_EQ(UCS_THREAD_MODE_MULTI, attr.max_thread_level);
}

TEST_F(Query, ClientBuiltForAnOlderApiStartsQuietly)
{
    ScopedEnv tls("UCX_TLS", "self");
    Lines log = logged([] {
        ucp_context_h context;
        Options options;
        ok(ucp_init_version(1, 13, &options.context, nullptr, &context));
        ucp_cleanup(context);
    });
    EXPECT_EQ("", joined(log));
}

TEST_F(Query, ContextAndWorkerReportWhatTheyWereGiven)
{
    Options options;
    options.context.field_mask |=
        UCP_PARAM_FIELD_NAME | UCP_PARAM_FIELD_TAG_SENDER_MASK | UCP_PARAM_FIELD_MT_WORKERS_SHARED |
        UCP_PARAM_FIELD_NODE_LOCAL_ID | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS |
        UCP_PARAM_FIELD_ESTIMATED_NUM_PPN;
    options.context.name = "our context";
    options.context.tag_sender_mask = UCS_MASK(20);
    options.context.mt_workers_shared = 1;
    options.context.node_local_id = 3;
    options.context.estimated_num_eps = 4096;
    options.context.estimated_num_ppn = 64;
    options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_NAME | UCP_WORKER_PARAM_FIELD_FLAGS;
    options.worker.name = "a worker whose name is far too long to be kept whole";
    options.worker.flags = ~uint64_t{0}; /* Open MPI leaves the other bits uninitialised */
    Node &node = add_node(transport("self"), options);

    auto context = masked<ucp_context_attr_t>(UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_THREAD_MODE |
                                              UCP_ATTR_FIELD_MEMORY_TYPES);
    ok(ucp_context_query(node.context, &context));
    EXPECT_STREQ("our context", context.name);
    EXPECT_EQ(UCS_THREAD_MODE_MULTI, context.thread_mode);
    EXPECT_TRUE(context.memory_types & UCS_BIT(UCS_MEMORY_TYPE_HOST));

    auto worker = masked<ucp_worker_attr_t>(UCP_WORKER_ATTR_FIELD_NAME |
                                            UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING);
    ok(ucp_worker_query(node.worker, &worker));
    EXPECT_EQ(std::string(options.worker.name, UCP_ENTITY_NAME_MAX - 1), worker.name);
    EXPECT_TRUE(worker.max_debug_string > 0 && worker.max_debug_string < MiB);
    transfer(node.connect(node), node);
}

/* Older clients have shorter structures, so a stray write would land on their stack. */
TEST_F(Query, WritesNothingThatWasNotAskedFor)
{
    Node &node = add_node(transport("self"));
    ucp_ep_h ep = node.connect(node);
    Window window(node, ep, 8);
    auto check = [](auto attr, const auto &query, Where at = {}) {
        Bytes before = bytes_at(&attr, sizeof(attr));
        ok(query(&attr), at);
        same(before, bytes_at(&attr, sizeof(attr)), at);
    };
    check(masked<ucp_lib_attr_t>(0), ucp_lib_query);
    check(masked<ucp_context_attr_t>(0),
          [&](auto *to) { return ucp_context_query(node.context, to); });
    check(masked<ucp_worker_attr_t>(0),
          [&](auto *to) { return ucp_worker_query(node.worker, to); });
    check(masked<ucp_ep_attr_t>(0), [&](auto *to) { return ucp_ep_query(ep, to); });
    check(masked<ucp_mem_attr_t>(0), [&](auto *to) { return ucp_mem_query(window.memh, to); });
}

using Address = Pair;
RUN_OVER(Address, every_transport());

TEST_P(Address, NamesItsWorker)
{
    auto uid = [](const Node &node) {
        Bytes address = node.address();
        auto attr = masked<ucp_worker_address_attr_t>(UCP_WORKER_ADDRESS_ATTR_FIELD_UID);
        ok(ucp_worker_address_query(reinterpret_cast<ucp_address_t *>(address.data()), &attr));
        return attr.worker_uid;
    };
    EXPECT_EQ(uid(*a), uid(*a));
    EXPECT_NE(uid(*a), uid(add_node(GetParam())));
}

TEST_P(Address, NetworkOnlyFormAlwaysExistsAndWorksOverANetwork)
{
    auto attr = masked<ucp_worker_attr_t>(UCP_WORKER_ATTR_FIELD_ADDRESS |
                                          UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS);
    attr.address_flags = UCP_WORKER_ADDRESS_FLAG_NET_ONLY;
    ok(ucp_worker_query(b->worker, &attr));
    if (over("tcp") || over_rdma()) {
        transfer(a->connect(to_address(attr.address)), *b);
    } else {
        EXPECT_LT(attr.address_length, b->address().size());
    }
    ucp_worker_release_address(b->worker, attr.address);
}

using OneDevice = Unopened;
RUN_OVER(OneDevice, only({"rc_verbs"}));

TEST_P(OneDevice, GetsOnlyTheFirstAllowedTransport)
{
    SKIP_ON_STOCK("opens them all");
    const std::pair<const char *, const char *> choices[] = {
        {"all", "rc_mlx5/"}, {"rc", "rc_mlx5/"}, {"rc_v,rc_x", "rc_mlx5/"}, {"^rc_x", "rc_verbs/"}};
    for (const auto &[allowed, chosen] : choices) {
        ucp_context_h context;
        ok(create_context({{"TLS", allowed}, {"NET_DEVICES", "mlx5_0:1"}}, options.context,
                          &context));
        Lines info = printed([&](FILE *stream) { ucp_context_print_info(context, stream); });
        ucp_cleanup(context);
        EXPECT_EQ(1U, count_containing(info, "/mlx5_0:1")) << joined(info);
        EXPECT_EQ(1U, count_containing(info, chosen)) << joined(info);
    }
}

using Print = Pair;
RUN_OVER(Print, every_transport());

TEST_P(Print, ContextListsResourcesAsOpenMpiScansThem)
{
    Lines info = printed([&](FILE *stream) { ucp_context_print_info(a->context, stream); }), found;
    for (const std::string &line : info) {
        char tl[128], device[128];
        if (line.size() < 127 &&
            sscanf(line.c_str(), "# resource %*d : md %*d dev %*d flags -- %[^/ \n\r]/%[^/ \n\r]",
                   tl, device) == 2) {
            found.push_back(std::string(tl) + "/" + device);
        }
    }
    const std::string wanted = over("tcp")   ? "tcp/lo"
                               : over_rdma() ? GetParam().name + "/mlx5_0:1"
                               : over("cma") ? "cma/memory"
                                             : "self/memory";
    EXPECT_EQ(1U, count_containing(found, wanted)) << joined(info);
    EXPECT_EQ(over("tcp"), count_containing(found, "tcp/") > 0) << joined(info);
}

TEST_P(Print, WorkerAndMemoryAreDescribed)
{
    Lines worker = printed([&](FILE *stream) { ucp_worker_print_info(a->worker, stream); });
    Lines memory = printed([&](FILE *stream) { ucp_mem_print_info("64k", a->context, stream); });
    EXPECT_GT(count_containing(worker, "worker"), 0U) << joined(worker);
    EXPECT_GT(count_containing(memory, "memory"), 0U) << joined(memory);
}

using Life = Unopened;
RUN_OVER(Life, every_transport());

TEST_P(Life, IsSilentAndLeavesNoDescriptorOpen)
{
    auto live = [&] {
        open();
        transfer(ep, *b, large());
        transfer(b->connect(*a), *a);
        Window(*b, ep, MiB, UCP_MEM_MAP_ALLOCATE).write(0, blank(8));
        remove_nodes();
    };
    auto open_descriptors = [] {
        size_t count = 0;
        for (int fd = 0; fd < 1024; fd++) {
            count += access(("/proc/self/fd/" + std::to_string(fd)).c_str(), F_OK) == 0;
        }
        return count;
    };
    live(); /* whatever lasts as long as the process */
    size_t before = open_descriptors();
    EXPECT_EQ("", joined(logged(live)));
    EXPECT_EQ(before, open_descriptors());
}

TEST_P(Life, ContextNeedsNoFeature)
{
    for (uint64_t mask : {0, int{UCP_PARAM_FIELD_FEATURES}}) {
        auto params = masked<ucp_params_t>(mask);
        params.features = 0;
        ucp_context_h context;
        logged([&] { ok(create_context(GetParam().settings, params, &context)); });
        ucp_cleanup(context);
    }
}

TEST_P(Life, ZeroInAnOptionalFieldMeansItsDefault)
{
    options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT;
    options.worker.am_alignment = 0;
    open();
    ucp_mem_map_params_t params = map_params(nullptr, 100, UCP_MEM_MAP_ALLOCATE);
    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER;
    params.exported_memh_buffer = nullptr;
    round_trip(ep, Window(*b, ep, params), 100);
}

TEST_P(Life, OneFeatureIsEnough)
{
    options.context.features = UCP_FEATURE_TAG;
    open();
    transfer(ep, *b, large());

    options.context.features = UCP_FEATURE_RMA;
    open();
    Window window(*b, ep, 20011);
    Op().put(ep, pattern(20011, 1), window.at(), window.key).finish();
    Op().flush(ep).finish();
    same(pattern(20011, 1), window.read(0, 20011));
}

/* None of these has a network transport open, so no garbled byte can become a destination. */
using Refusal = Ucp;

TEST_F(Refusal, UnknownTransportOrDeviceFails)
{
    logged([] {
        expect_status(UCS_ERR_NO_DEVICE, try_init({{"TLS", "pigeon"}}));
        expect_status(UCS_ERR_NO_DEVICE, try_init({{"TLS", "tcp"}, {"NET_DEVICES", "loft7"}}));
    });
}

TEST_F(Refusal, UnknownTransportOrDeviceIsNamedInOneLine)
{
    SKIP_ON_STOCK("logs a warning and then an error");
    expect_refusal("pigeon", [] { return try_init({{"TLS", "pigeon"}}); });
    expect_refusal("loft7", [] { return try_init({{"TLS", "tcp"}, {"NET_DEVICES", "loft7"}}); });
}

TEST_F(Refusal, BadValueIsNamedAndChangesNothing)
{
    ucp_config_t *config;
    ok(ucp_config_read(nullptr, nullptr, &config));
    auto print = [&](FILE *to) { ucp_config_print(config, to, nullptr, UCS_CONFIG_PRINT_CONFIG); };
    Lines before = printed(print);
    for (const char *name : {"RNDV_THRESH", "ZCOPY_THRESH", "RNDV_SCHEME"}) {
        expect_refusal("plenty", [&] { return ucp_config_modify(config, name, "plenty"); });
    }
    EXPECT_EQ(joined(before), joined(printed(print)));
    ucp_config_release(config);
}

TEST_F(Refusal, BadValueInTheEnvironmentIsNamed)
{
    ScopedEnv bad("UCX_RNDV_THRESH", "plenty");
    ucp_config_t *config;
    expect_refusal("plenty", [&] { return ucp_config_read(nullptr, nullptr, &config); });
}

TEST_F(Refusal, PeerWithNoTransportInCommonIsUnreachable)
{
    Node &from = add_node(transport("shm")), &to = add_node(transport("self"));
    ucp_ep_h ep;
    Bytes address = to.address();
    expect_status(UCS_ERR_UNREACHABLE, expect_refusal("transport", [&] {
                      return from.try_connect(to_address(address.data()), &ep);
                  }));
    transfer(from.connect(from), from);
}

/* Bytes that are no address or key of ours: the last is a real one with its first byte spoilt. */
static std::vector<Bytes> garbled(Bytes real)
{
    real.at(0) ^= 0x5a;
    real.resize(4096);
    return {Bytes(4096, 0), Bytes(4096, 0xff), pattern(4096, 1), real};
}

TEST_F(Refusal, GarbledAddress)
{
    SKIP_ON_STOCK("trusts an address");
    Node &node = add_node(transport("shm"));
    for (Bytes &address : garbled(node.address())) {
        ucp_ep_h ep;
        auto attr = masked<ucp_worker_address_attr_t>(UCP_WORKER_ADDRESS_ATTR_FIELD_UID);
        expect_refusal("address",
                       [&] { return node.try_connect(to_address(address.data()), &ep); });
        expect_refusal("address", [&] {
            return ucp_worker_address_query(reinterpret_cast<ucp_address_t *>(address.data()),
                                            &attr);
        });
    }
    transfer(node.connect(node), node);
}

TEST_F(Refusal, GarbledKey)
{
    SKIP_ON_STOCK("trusts a key");
    Node &node = add_node(transport("shm"));
    ucp_ep_h ep = node.connect(node);
    Window window(node, ep, 100, UCP_MEM_MAP_ALLOCATE);
    for (const Bytes &packed : garbled(packed_key(node.context, window.memh))) {
        ucp_rkey_h key;
        expect_refusal("key", [&] { return ucp_ep_rkey_unpack(ep, packed.data(), &key); });
    }
    transfer(ep, node);
}

TEST_F(Refusal, MissingOrContradictoryParameters)
{
    SKIP_ON_STOCK("refuses some silently, and tries to allocate at a fixed NULL");
    Node &node = add_node(transport("self"));
    auto refused = [](const std::function<ucs_status_t()> &action, Where at = {}) {
        expect_status(UCS_ERR_INVALID_PARAM, expect_refusal("", action, at), at);
    };
    ucp_ep_h ep;
    ucp_listener_h listener;
    ucp_mem_h memh;
    auto no_listener = masked<ucp_listener_params_t>(0);
    refused([&] { return node.try_connect(masked<ucp_ep_params_t>(0), &ep); });
    refused([&] { return ucp_listener_create(node.worker, &no_listener, &listener); });
    for (const ucp_mem_map_params_t &params :
         {masked<ucp_mem_map_params_t>(0), map_params(nullptr, 100),
          map_params(nullptr, 100, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED)}) {
        refused([&] { return ucp_mem_map(node.context, &params, &memh); });
    }
}

TEST_F(Refusal, MalformedOperations)
{
    SKIP_ON_STOCK("is usually built without parameter checks");
    Node &node = add_node(transport("self"));
    ucp_ep_h ep = node.connect(node);
    Window window(node, ep, 64);
    uint64_t operand = 1, reply = 0;
    auto atomic = [&](ucp_atomic_op_t opcode, size_t width, size_t offset) {
        return Op()
            .atomic(ep, opcode, width, &operand, &reply, window.at(offset), window.key)
            .wait();
    };
    expect_refusal("", [&] { return atomic(UCP_ATOMIC_OP_ADD, 2, 0); });
    expect_refusal("", [&] { return atomic(UCP_ATOMIC_OP_ADD, 8, 4); });
    expect_refusal("", [&] { return atomic(UCP_ATOMIC_OP_LAST, 8, 0); });
    expect_refusal("", [&] { return Op().send(ep, {&operand, 1, UCP_DATATYPE_STRIDED}).wait(); });
    expect_refusal("", [&] { return Op().am_send(ep, 0, blank(MiB), Bytes()).wait(); });
    expect_refusal("", [&] { return Op().am_send(ep, 65536, Bytes(), Bytes()).wait(); });
    same(blank(64), window.read(0, 64));
    transfer(ep, node);
}

TEST_F(Refusal, ExportOfHostMemoryWithoutAnAdapter)
{
    Node &node = add_node(transport("shm"));
    Window window(node, nullptr, 100);
    ucp_memh_pack_params_t params = {UCP_MEMH_PACK_PARAM_FIELD_FLAGS, UCP_MEMH_PACK_FLAG_EXPORT};
    void *buffer;
    size_t size;
    logged([&] {
        expect_status(UCS_ERR_UNSUPPORTED, ucp_memh_pack(window.memh, &params, &buffer, &size));
    });
}

TEST_F(Refusal, OtherVendorsMemoryAndDeviceListsAreUnsupported)
{
    SKIP_ON_STOCK("has them");
    Node &node = add_node(transport("shm"));
    ucp_mem_map_params_t gpu = map_params(nullptr, 100, UCP_MEM_MAP_ALLOCATE);
    gpu.field_mask |= UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
    gpu.memory_type = UCS_MEMORY_TYPE_ZE_DEVICE;
    auto list = masked<ucp_device_mem_list_params_t>(0);
    ucp_device_local_mem_list_h local;
    ucp_device_remote_mem_list_h remote;
    ucp_mem_h memh;
    logged([&] {
        for (ucs_status_t status : {ucp_mem_map(node.context, &gpu, &memh),
                                    ucp_device_local_mem_list_create(&list, &local),
                                    ucp_device_remote_mem_list_create(&list, &remote)}) {
            expect_status(UCS_ERR_UNSUPPORTED, status);
        }
    });
}

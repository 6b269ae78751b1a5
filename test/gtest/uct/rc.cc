/* What the RC transports have in common. */
#include "rc.h"

extern "C" {
#include <uct/ib/rc/iface.h>
}

#include <arpa/inet.h>
#include <cstring>
#include <deque>
#include <dlfcn.h>
#include <filesystem>
#include <fstream>
#include <linux/mempolicy.h>
#include <random>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr uint64_t KEY = 77;

void Rc::mix(size_t rounds)
{
    const size_t slot = 2048, size = rounds * slot;
    const Bytes data = pattern(size, 1);
    Region source(*a, data), target(*b, blank(size)), fetched(*a, blank(size)), sum(*b, Bytes(8));
    std::deque<Completion> comps;
    std::vector<uint64_t> sums(rounds);

    for (size_t n = 0; n < rounds; n++) {
        const size_t at = n * slot, cut = n % (a->attr.cap.put.max_short + 1);
        const uint64_t remote = target.address + at;
        Bytes middle = slice(data, at + cut, 1000 - cut);
        auto tail = source.iov(at + 1000, slot - 1000, 1 + n % a->attr.cap.put.max_iov);
        auto back = fetched.iov(at, slot, 1 + n % a->attr.cap.get.max_iov);

        expect_posted([&] { return uct_ep_put_short(ep, &data[at], cut, remote, target.rkey); });
        expect_posted(
            [&] { return uct_ep_put_bcopy(ep, pack_bytes, &middle, remote + cut, target.rkey); });
        expect_posted([&] {
            return uct_ep_put_zcopy(ep, tail.data(), tail.size(), remote + 1000, target.rkey, NULL);
        });
        send(ep, numbered(n));
        comps.emplace_back().count = 2;
        expect_posted([&] {
            return uct_ep_get_zcopy(ep, back.data(), back.size(), remote, target.rkey,
                                    &comps.back());
        });
        expect_posted([&] {
            return uct_ep_atomic64_fetch(ep, UCT_ATOMIC_OP_ADD, 1, &sums[n], sum.address, sum.rkey,
                                         &comps.back());
        });
    }
    flush(ep);
    expect_numbered(*b, rounds);
    EXPECT_BYTES(data, fetched.content());
    for (size_t n = 0; n < rounds; n++) {
        ASSERT_EQ(1U, comps[n].calls);
        ASSERT_EQ(n, sums[n]);
    }
}

/* The build folder has the layout of an installation, so libuct needs no second search path. */
TEST_P(Rc, TheModuleIsLoadedFromTheFolderBesideLibuct)
{
    const auto file_of = [](const void *address) {
        Dl_info info;
        require(dladdr(address, &info) != 0, "the address is in a shared object");
        return std::filesystem::path(info.dli_fname);
    };
    const auto libuct = file_of(uct_device_type_names[0]);
    EXPECT_EQ(libuct.parent_path() / "laneway/libuct_ib.so", file_of(a->component));
}

TEST_P(Rc, QueuesFitTheDevicesLimitsEvenIfItStatesNone)
{
    for (const char *limit : {"16", "0"}) {
        ScopedEnv env("MLX5_MODEL_STATED_QUEUE_LIMIT", limit);
        open();
        mix(50);
    }
}

TEST_P(Rc, EveryOperationSurvivesWrapAndBackPressure)
{
    for (const Settings &settings : {TINY, Settings{}}) {
        open(settings);
        EXPECT_EQ(0U, growth(MLX5_MODEL_ERROR, [&] { mix(450); }));
    }
}

TEST_P(Rc, CountersWrapAndFewShortSendsAreSignalled)
{
    const uint64_t count = 70000;
    uint64_t next = 0;
    b->handler = [&](uint8_t, void *data, size_t) { ASSERT_EQ(next++, *(uint64_t *)data); };
    EXPECT_LE(growth(MLX5_MODEL_SIGNALLED,
                     [&] {
                         for (uint64_t n = 0; n < count; n++) {
                             expect_posted([&] { return uct_ep_am_short(ep, ID, n, "", 0); });
                         }
                         flush(ep);
                     }),
              count / 32);
    wait_until([&] { return next == count; });
}

TEST_P(Rc, AnEndpointCostsNoQueuePairUntilItSends)
{
    EXPECT_EQ(0U, growth(MLX5_MODEL_QP, [&] { flush(a->connect(b->address)); }));
    EXPECT_EQ(2U, growth(MLX5_MODEL_QP, [&] { connect(); }));
}

TEST_P(Rc, TheAtomicsFlagsFollowTheDevice)
{
    for (int capability : {IBV_ATOMIC_NONE, IBV_ATOMIC_HCA, IBV_ATOMIC_GLOB}) {
        model->set_atomics(capability);
        open();
        EXPECT_EQ(capability != IBV_ATOMIC_NONE, a->has(UCT_IFACE_FLAG_ATOMIC_DEVICE));
        EXPECT_EQ(capability == IBV_ATOMIC_GLOB, a->has(UCT_IFACE_FLAG_ATOMIC_CPU));
        send_singly(1, 8);
    }
    mix(5);
}

/* The sends that are stuck keep the connection alive after its endpoint. */
TEST_P(Rc, APeerThatWasAwaitedReachesNoMemoryOnceTheEndpointIsStopped)
{
    open({{"RX_QUEUE_LEN", "4"}});
    const Region target(*a, blank(8));
    ep = a->connect(b->address, KEY);
    uct_ep_h back = b->connect(a->address, KEY);
    const auto await = [&] { return a->base()->driver->ep_connect(uct_base_ep(ep)); };

    b->is_stalled = true;
    EXPECT_EQ(UCS_ERR_NO_RESOURCE, await());
    EXPECT_EQ(UCS_OK, retry(await));
    b->is_stalled = false;
    send(back, numbered(0));
    b->is_stalled = true;
    send_numbered(ep, 0, 30);
    a->destroy(ep);

    check(uct_ep_put_short(back, "x", 1, target.address, target.rkey));
    b->is_stalled = false;
    wait_until([&] { return !b->failures.empty(); });
    EXPECT_BYTES(blank(8), target.content());
}

TEST_P(Rc, APassiveTargetNeedsNoProgress)
{
    b->is_stalled = true;
    Region source(*a, pattern(MiB, 1)), target(*b, blank(MiB));
    check(finish([&](uct_completion_t *comp) { return put(ep, source, target, MiB, comp); }));
    EXPECT_BYTES(source.content(), target.content());
}

TEST_P(Rc, CrossingAndLostDatagramsStillGiveOnePairOfQueuePairs)
{
    for (unsigned lost = 0; lost < 6; lost++) {
        uct_ep_h there = a->connect(b->address, lost), here = b->connect(a->address, lost);
        const auto cross = [&] {
            model->hold_sends(true);
            model->lose_datagrams(lost);
            EXPECT_EQ(UCS_ERR_NO_RESOURCE, try_send(there, numbered(0)));
            EXPECT_EQ(UCS_ERR_NO_RESOURCE, try_send(here, numbered(0)));
            model->hold_sends(false);
            EXPECT_EQ(0U, growth(MLX5_MODEL_TIMEOUT, [&] {
                          send_numbered(there, 0, 5);
                          send_numbered(here, 0, 5);
                          expect_numbered(*a, 5);
                          expect_numbered(*b, 5);
                      }));
        };
        EXPECT_EQ(2U, growth(MLX5_MODEL_QP, cross));
    }
}

TEST_P(Rc, ASleeperIsWokenWhenItsConnectionIsReady)
{
    b->is_stalled = true;
    model->lose_datagrams(2);
    a->sleep_until([&] { return try_send(ep, numbered(0)) == UCS_OK; });
}

TEST_P(Rc, AKeyWorksAgainThoughTheGoodbyeWasLost)
{
    uct_ep_h old = a->connect(b->address, KEY), here = b->connect(a->address, KEY);
    send_numbered(old, 0, 1);
    send_numbered(here, 0, 1);
    expect_numbered(*a, 1);
    flush(here);
    usleep(100000); /* lets the handshake finish, so that the lost datagram is the goodbye */
    model->lose_datagrams(1);
    a->destroy(old);
    send_numbered(a->connect(b->address, KEY), 1, 2);
    expect_numbered(*b, 2);
    ASSERT_EQ(1U, b->failures.size());
    EXPECT_EQ(std::make_pair(here, UCS_ERR_CONNECTION_RESET), b->failures[0]);
}

TEST_P(Rc, ARequestWithoutThePeersIdIsNotAnswered)
{
    open({{"CONNECT_TIMEOUT", "200ms"}});
    Address wrong = b->address;
    wrong.iface[7] ^= 1;
    ep = a->connect(wrong);
    EXPECT_EQ(1U, growth(MLX5_MODEL_QP, [&] {
                  EXPECT_EQ(UCS_ERR_NO_RESOURCE, try_send(ep, numbered(0)));
                  EXPECT_PRED2(contains, expect_failure(UCS_ERR_UNREACHABLE), "no answer in 0.2 s");
              }));
}

TEST_P(Rc, PeersMustAgreeOnTheSegmentSizeButNotOnMtuOrReadDepth)
{
    b = std::make_shared<Node>(GetParam(), Settings{{"PATH_MTU", "512"}, {"MAX_RD_ATOMIC", "2"}});
    ep = a->connect(b->address);
    mix(20);

    b = std::make_shared<Node>(GetParam(), Settings{{"SEG_SIZE", "4k"}});
    wait_until([&] { return !a->failures.empty(); });
    a->failures.clear();
    ep = a->connect(b->address);
    try_send(ep, numbered(0));
    EXPECT_PRED2(contains, expect_failure(UCS_ERR_UNREACHABLE), "8256 here, but 4096 there");
}

TEST_P(Rc, AFailedWqeEndsItselfAndThoseBehindIt)
{
    for (unsigned failing = 0; failing < 4; failing++) {
        open();
        connect();
        Region source(*a, pattern(KiB, 1)), target(*b, blank(KiB));
        Completion comps[4];
        model->fail_wqe(failing + 1, MLX5_OPCODE_RDMA_WRITE, MLX5_CQE_SYNDROME_REMOTE_OP_ERR);
        for (Completion &comp : comps) {
            ASSERT_EQ(UCS_INPROGRESS, put(ep, source, target, KiB, &comp));
        }

        std::string reason = expect_failure(UCS_ERR_IO_ERROR);
        EXPECT_PRED2(contains, reason, "process " + std::to_string(getpid()));
        EXPECT_PRED2(contains, reason, "a put failed: the peer's device");
        for (unsigned i = 0; i < 4; i++) {
            EXPECT_EQ(1U, comps[i].calls);
            EXPECT_EQ(i < failing ? UCS_OK : UCS_ERR_IO_ERROR, comps[i].status);
        }
    }
}

TEST_P(Rc, AnAccessBeyondItsKeyFailsOnlyThatConnection)
{
    Region target(*b, blank(KiB));
    expect_posted([&] { return uct_ep_put_short(ep, "x", 1, target.address - 1, target.rkey); });
    EXPECT_PRED2(contains, expect_failure(UCS_ERR_INVALID_ADDR), "a put failed: the remote key");
    ep = a->connect(b->address);
    mix(5);
}

TEST_P(Rc, ReadOnlyMemoryCanBeReadButNotWritten)
{
    void *page = mmap(nullptr, KiB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uct_mem_h memh;
    uct_rkey_bundle_t key;
    uint8_t packed[8];

    const auto lines = logged([&] {
        EXPECT_NE(UCS_OK, uct_md_mem_reg(b->md, page, KiB, UCT_MD_MEM_ACCESS_ALL, &memh));
        EXPECT_NE(UCS_OK,
                  uct_md_mem_reg(b->md, page, KiB,
                                 UCT_MD_MEM_ACCESS_ALL | UCT_MD_MEM_FLAG_HIDE_ERRORS, &memh));
    });
    EXPECT_EQ(1U, count_containing(lines, "cannot register")) << joined(lines);

    check(uct_md_mem_reg(b->md, page, KiB,
                         UCT_MD_MEM_ACCESS_LOCAL_READ | UCT_MD_MEM_ACCESS_REMOTE_GET, &memh));
    check(uct_md_mkey_pack(b->md, memh, packed));
    check(uct_rkey_unpack(a->component, packed, &key));
    Region copy(*a, blank(KiB));
    check(finish([&](uct_completion_t *comp) {
        return uct_ep_get_zcopy(ep, copy.iov(0, KiB).data(), 1, (uintptr_t)page, key.rkey, comp);
    }));
    EXPECT_BYTES(Bytes(KiB, 0), copy.content());
    expect_posted([&] { return uct_ep_put_short(ep, "x", 1, (uintptr_t)page, key.rkey); });
    expect_failure(UCS_ERR_INVALID_ADDR);
    check(uct_md_mem_dereg(b->md, memh));
    munmap(page, KiB);
}

TEST_P(Rc, APeerThatVanishesWithoutAGoodbyeIsFoundByACheck)
{
    open({{"TIMEOUT", "1ms"}});
    connect();
    model->lose_datagrams(100);
    b.reset();
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET,
              finish([&](uct_completion_t *comp) { return uct_ep_check(ep, 0, comp); }));
    EXPECT_PRED2(contains, expect_failure(UCS_ERR_CONNECTION_RESET), "no answer");
}

TEST_P(Rc, SendsOutliveTheirEndpointWhileTheReceiverIsFull)
{
    open({{"RX_QUEUE_LEN", "4"}});
    ep = a->connect(b->address, KEY);
    b->connect(a->address, KEY);
    b->is_stalled = true;
    send_numbered(ep, 0, 30);

    Completion flushed;
    ASSERT_EQ(UCS_INPROGRESS, uct_ep_flush(ep, 0, &flushed));
    a->destroy(ep);
    EXPECT_EQ(UCS_ERR_CANCELED, flushed.status);
    b->is_stalled = false;
    wait_until([&] { return !b->failures.empty(); });
    expect_numbered(*b, 30);
    EXPECT_EQ(1U, flushed.calls);
}

TEST_P(Rc, DestroyingAnEndpointTakesBackTheCallersMemory)
{
    open({{"RX_QUEUE_LEN", "4"}});
    b->is_stalled = true;
    send_numbered(ep, 0, 5); /* the last of these find no buffer, and hold up the get */

    Region remote(*b, pattern(KiB, 1)), local(*a, blank(KiB));
    Completion comp;
    ASSERT_EQ(UCS_INPROGRESS, uct_ep_get_zcopy(ep, local.iov(0, KiB).data(), 1, remote.address,
                                               remote.rkey, &comp));
    a->destroy(ep);
    EXPECT_EQ(UCS_ERR_CANCELED, comp.status);

    b->is_stalled = false;
    wait_until([&] { return !b->inbox.empty() && ucs_list_is_empty(&b->base()->eps); });
    EXPECT_BYTES(blank(KiB), local.content());
    EXPECT_EQ(1U, comp.calls);
}

TEST_P(Rc, ConnectionsThatEndMidStreamLeakNoCreditOrBuffer)
{
    open(TINY);
    for (uint64_t key = 0; key < 40; key++) {
        uct_ep_h there = a->connect(b->address, key), here = b->connect(a->address, key);
        send_numbered(there, 0, 1);
        send_until_full(there, 1);
        b->destroy(here);
        wait_until([&] { return a->failures.size() > key; });
    }
    b->inbox.clear();
    mix(20);
}

/* Both sides open, use and destroy two keys at random, while some datagrams get lost. */
TEST_P(Rc, ChurnKeepsEachConnectionInOrderAndLeavesItsKeyUsable)
{
    struct End {
        uct_ep_h ep;
        uint64_t next; /* the endpoint's number in the high half, its message count in the low */
    } ends[2][2] = {};
    std::map<uint64_t, uint64_t> last;
    std::mt19937 random(1); /* the threads' timing varies it enough */
    uint64_t num_made = 0;

    open({{"TIMEOUT", "5ms"}, {"RX_QUEUE_LEN", "8"}, {"TX_CQ_LEN", "64"}});
    Node *nodes[] = {a.get(), b.get()};
    for (Node *node : nodes) {
        node->handler = [&](uint8_t, void *data, size_t) {
            uint64_t value = *static_cast<uint64_t *>(data);
            auto [place, is_first] = last.try_emplace(value >> 32, value);
            ASSERT_EQ(is_first ? value >> 32 << 32 : ++place->second, value);
        };
    }
    const auto step = [&](unsigned side, unsigned key, bool destroy) {
        End &end = ends[side][key];
        if (end.ep == nullptr) {
            end = {nodes[side]->connect(nodes[!side]->address, key), ++num_made << 32};
        }
        ucs_status_t status = uct_ep_am_short(end.ep, ID, end.next, "", 0);
        end.next += status == UCS_OK;
        if (destroy || (status != UCS_OK && status != UCS_ERR_NO_RESOURCE)) {
            nodes[side]->destroy(std::exchange(end.ep, nullptr));
        }
    };

    for (double end = now_s() + 2; now_s() < end; usleep(random() % 50)) {
        step(random() % 2, random() % 2, random() % 40 == 0);
        uct_iface_progress(nodes[random() % 2]->iface);
        model->lose_datagrams(random() % 10 == 0);
    }

    model->lose_datagrams(0);
    const std::map<uint64_t, uint64_t> before = last;
    for (unsigned i = 0; i < 4; i++) {
        wait_until([&] {
            step(i / 2, i % 2, false);
            uint64_t maker = ends[i / 2][i % 2].next >> 32;
            return last.count(maker) && (!before.count(maker) || last[maker] > before.at(maker));
        });
    }
    b.reset();
    a.reset();
}

/* Each endpoint leaves a send unsignalled, and then all of them are flushed at once. */
TEST_P(Rc, ThousandsOfEndpointsDoNotOverrunACompletionQueue)
{
    open({{"TX_CQ_LEN", "256"}, {"TX_QUEUE_LEN", "16"}, {"CONNECT_TIMEOUT", "60s"}});
    std::vector<uct_ep_h> eps(is(RC_MLX5) ? 2000 : 300); /* both share the accounting code */
    size_t received = 0;
    b->handler = [&](uint8_t, void *, size_t) { received++; };
    const auto action = [&] {
        for (uct_ep_h &each : eps) {
            each = a->connect(b->address);
            EXPECT_EQ(UCS_ERR_NO_RESOURCE, uct_ep_am_short(each, ID, 0, "", 0));
        }
        for (uct_ep_h each : eps) {
            expect_posted([&] { return uct_ep_am_short(each, ID, 0, "", 0); });
        }
        wait_until([&] { return received == eps.size(); });

        size_t posted = 0;
        for (uct_ep_h each : eps) {
            while (uct_ep_am_short(each, ID, 0, "", 0) == UCS_OK) {
                posted++;
            }
            EXPECT_GE(uct_ep_flush(each, 0, nullptr), 0);
        }
        EXPECT_LT(posted, 256U);
        wait_until([&] { return uct_iface_flush(a->iface, 0, nullptr) == UCS_OK; });
    };
    EXPECT_EQ(0U, growth(MLX5_MODEL_ERROR, action));
    EXPECT_TRUE(a->failures.empty());
}

TEST_P(Rc, GetsRespectTheReadDepthAndPutsNeedNoCredit)
{
    open({{"MAX_RD_ATOMIC", "3"}});
    connect();
    Region local(*a, blank(KiB)), remote(*b, blank(KiB));
    const auto get = [&] {
        return uct_ep_get_zcopy(ep, local.iov(0, 8).data(), 1, remote.address, remote.rkey, NULL);
    };
    for (int i = 0; i < 3; i++) {
        EXPECT_EQ(UCS_INPROGRESS, get());
    }
    EXPECT_EQ(UCS_ERR_NO_RESOURCE, get());
    EXPECT_EQ(UCS_INPROGRESS, put(ep, local, remote, KiB, nullptr));
    flush(ep);
}

TEST_P(Rc, BadSettingsAreNamedInOneLine)
{
    for (const auto &setting : Settings{{"GID_INDEX", "9"},
                                        {"PKEY", "0x123"},
                                        {"SL", "16"},
                                        {"SEG_SIZE", "10"},
                                        {"RX_QUEUE_LEN", "0"}}) {
        uct_iface_h iface;
        const auto lines =
            logged([&] { EXPECT_EQ(UCS_ERR_INVALID_PARAM, a->open_iface({}, {setting}, &iface)); });
        ASSERT_EQ(1U, lines.size()) << joined(lines);
        EXPECT_PRED2(contains, lines[0], setting.first);
        EXPECT_PRED2(contains, lines[0], std::string(" ") + setting.second);
    }
}

TEST_P(Rc, TheLockedMemoryLimitIsNamedAndLeavesNothingBehind)
{
    rlimit old_limit;
    getrlimit(RLIMIT_MEMLOCK, &old_limit);
    const rlimit limit = {std::min<rlim_t>(old_limit.rlim_cur, 8 * MiB), old_limit.rlim_max};
    const size_t descriptors = open_descriptors();
    ScopedEnv env("MLX5_MODEL_PIN_LIMIT", "8388608");
    uct_iface_h iface;

    setrlimit(RLIMIT_MEMLOCK, &limit);
    const auto lines = logged([&] {
        EXPECT_EQ(UCS_ERR_NO_MEMORY, a->open_iface({}, {{"RX_QUEUE_LEN", "1024"}}, &iface));
    });
    setrlimit(RLIMIT_MEMLOCK, &old_limit);
    EXPECT_EQ(1U, count_containing(lines, "ulimit -l")) << joined(lines);
    EXPECT_EQ(descriptors, open_descriptors());
    mix(100); /* two ordinary interfaces fit */
}

/* The model has no RoCE, so this fakes enough of a RoCE port to test the choice of addresses. */
TEST_P(Rc, OnRoceTheGidIsChosenAndDecidesWhoIsReachable)
{
    namespace fs = std::filesystem;
    const fs::path port = fs::path(getenv("SYSFS_PATH")) / "class/infiniband/mlx5_0/ports/1";
    const std::pair<const char *, const char *> gids[] = {
        {"0000:0000:0000:0000:0000:ffff:7f00:0001", "IB/RoCE v1"},
        {"fe80:0000:0000:0000:0000:0000:0000:0001", "RoCE v2"},
        {"0000:0000:0000:0000:0000:0000:0000:0000", "RoCE v2"},
        {"0000:0000:0000:0000:0000:ffff:7f00:0001", "RoCE v2"},
        {"fd00:0000:0000:0000:0000:0000:0000:0001", "RoCE v2"},
        {"0000:0000:0000:0000:0000:ffff:c633:6401", "RoCE v2"}};
    std::shared_ptr<void> undo(nullptr, [&](void *) {
        fs::remove_all(port / "gid_attrs");
        for (size_t i = 1; i <= std::size(gids); i++) {
            fs::remove(port / "gids" / std::to_string(i));
        }
    });
    fs::create_directories(port / "gid_attrs/types");
    for (size_t i = 1; i <= std::size(gids); i++) {
        std::ofstream(port / "gids" / std::to_string(i)) << gids[i - 1].first << "\n";
        std::ofstream(port / "gid_attrs/types" / std::to_string(i)) << gids[i - 1].second << "\n";
    }

    Domain domain(GetParam());
    static decltype(verbs_context::query_port) query_port;
    query_port = std::exchange(verbs_of(domain)->query_port, [](ibv_context *context, uint8_t n,
                                                                ibv_port_attr *attr, size_t size) {
        int error = query_port(context, n, attr, size);
        attr->link_layer = IBV_LINK_LAYER_ETHERNET;
        attr->gid_tbl_len = 8;
        return error;
    });

    uct_iface_h iface;
    uct_ib_device_address_t own[UCT_IB_ROCE_ADDRESSES];
    check(domain.open_iface({}, {}, &iface));
    ASSERT_EQ(sizeof(own), uct_base_iface(iface)->attr.device_addr_len);
    check(uct_iface_get_device_address(iface, (uct_device_addr_t *)own));

    /* How well a peer with these addresses is reached, and at which of them. */
    const auto reach = [&](const std::vector<const char *> &ips,
                           uint8_t link = UCT_IB_LINK_ROCE_V2) {
        uct_ib_device_address_t peer[UCT_IB_ROCE_ADDRESSES] = {};
        for (size_t i = 0; i < ips.size(); i++) {
            peer[i] = own[0];
            peer[i].link = link;
            peer[i].subnet_bits = 128;
            inet_pton(AF_INET6, ips[i], peer[i].gid);
        }

        const uct_driver_t *driver = uct_base_iface(iface)->driver;
        const uct_reach_t result = driver->iface_reach(uct_base_iface(iface), peer, "");
        uct_rc_ep_t end{};
        char chosen[INET6_ADDRSTRLEN];
        end.super.super.iface = iface;
        driver->ep_claim(&end.super, peer, a->address.iface.data());
        inet_ntop(AF_INET6, end.peer.device.gid, chosen, sizeof(chosen));
        return std::make_pair(result, std::string(result == UCT_REACH_NONE ? "" : chosen));
    };
    using Choice = std::pair<uct_reach_t, std::string>;
    EXPECT_EQ(Choice(UCT_REACH_DIRECT, "::ffff:127.0.0.9"),
              reach({"::ffff:192.0.2.1", "::ffff:127.0.0.9"}));
    EXPECT_EQ(Choice(UCT_REACH_DIRECT, "fd00::1"), reach({"::ffff:192.0.2.1", "fd00::1"}));
    EXPECT_EQ(Choice(UCT_REACH_ROUTED, "::ffff:198.51.100.7"),
              reach({"fd77::1", "::ffff:192.0.2.1", "::ffff:198.51.100.7"}));
    EXPECT_EQ(Choice(UCT_REACH_ROUTED, "fd77::1"), reach({"fd77::1"}));
    EXPECT_EQ(UCT_REACH_NONE, reach({"::ffff:127.0.0.1"}, UCT_IB_LINK_ROCE_V1).first);
    EXPECT_EQ(UCT_REACH_NONE, reach({"fe80::2"}).first);
    EXPECT_FALSE(uct_iface_is_reachable(iface, (uct_device_addr_t *)a->address.device.data(),
                                        (uct_iface_addr_t *)a->address.iface.data()));
    uct_iface_close(iface);

    check(domain.open_iface({}, {{"GID_INDEX", "5"}}, &iface));
    check(uct_iface_get_device_address(iface, (uct_device_addr_t *)own));
    EXPECT_EQ(0xfd, own[0].gid[0]);
    EXPECT_EQ(UCT_REACH_NONE, reach({"::ffff:127.0.0.1"}).first);
    uct_iface_close(iface);
}

/* With one NUMA node, the test can only check the policy under which the queues are created. */
TEST_P(Rc, QueuesAreMadeOnTheDevicesNumaNode)
{
#ifndef HAVE_LIBNUMA
    GTEST_SKIP() << "this build has no libnuma";
#endif
    static const auto policy = [] {
        int mode = -1;
        syscall(SYS_get_mempolicy, &mode, nullptr, 0L, nullptr, 0L);
        return mode;
    };
    const unsigned long first = 1;
    if (policy() != MPOL_DEFAULT || syscall(SYS_set_mempolicy, MPOL_PREFERRED, &first, 2L) != 0) {
        GTEST_SKIP() << "the memory policy is not ours to set";
    }
    syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0L);

    static int seen;
    Domain domain(GetParam());
    verbs_of(domain)->alloc_td = [](ibv_context *, ibv_td_init_attr *) -> ibv_td * {
        seen = policy();
        return nullptr;
    };
    for (int node : {0, -1}) {
        std::ofstream(getenv("SYSFS_PATH") +
                      std::string("/class/infiniband/mlx5_0/device/numa_node"))
            << node << "\n";
        uct_iface_h iface;
        check(domain.open_iface({}, {}, &iface));
        uct_iface_close(iface);
        EXPECT_EQ(node == 0 ? MPOL_PREFERRED : MPOL_DEFAULT, seen);
        EXPECT_EQ(MPOL_DEFAULT, policy());
    }
}

RUN_ON(Rc, RC_MLX5, RC_VERBS);

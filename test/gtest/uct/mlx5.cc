/* What is particular to rc_mlx5. */
#include "rc.h"

extern "C" {
#include <ucs/arch/cpu.h>
}

#include <thread>

using Mlx5 = Rc;

TEST_P(Mlx5, TheModeDecidesBetweenBlueFlameAndDoorbells)
{
    for (std::string mode : {"auto", "bf_post", "bf_post_mt", "db", "db_lock"}) {
        SCOPED_TRACE(mode);
        open({{"MMIO_MODE", mode}});
        connect();
        send_singly(1, 8); /* lets the last handshake datagram go first */
        for (size_t length : {8, 200}) {
            const auto action = [&] { send_singly(100, length); };
            if (mode[0] == 'd') {
                EXPECT_EQ(0U, growth(MLX5_MODEL_BLUEFLAME, action));
                EXPECT_EQ(100U, growth(MLX5_MODEL_DOORBELL, action));
            } else {
                EXPECT_GT(growth(MLX5_MODEL_BLUEFLAME_EXACT, action), 50U);
            }
        }
    }
}

TEST_P(Mlx5, St64bIsRefusedInOneLineWhereTheCpuLacksIt)
{
    if (ucs_cpu_features() & UCS_CPU_LS64) {
        GTEST_SKIP() << "this CPU has ST64B";
    }
    for (const char *name :
         {"UCX_RC_MLX5_BF_COPY_MODE", "UCX_MLX5_BF_COPY_MODE", "UCX_IB_BF_COPY_MODE"}) {
        ScopedEnv env(name, "st64b");
        uct_iface_h iface;
        const auto lines =
            logged([&] { EXPECT_EQ(UCS_ERR_UNSUPPORTED, a->open_iface({}, {}, &iface)); });
        ASSERT_EQ(1U, lines.size()) << joined(lines);
        EXPECT_PRED2(contains, lines[0], "BF_COPY_MODE=st64b needs an AArch64 CPU with LS64");
    }

    ScopedEnv weaker("UCX_IB_BF_COPY_MODE", "st64b"), env("UCX_RC_MLX5_BF_COPY_MODE", "generic");
    open();
    send_singly(20, 200);
}

TEST_P(Mlx5, AnUnknownCopyModeIsRefusedWhenParsed)
{
    for (const char *word : {"avx", "st64", "st64bv", "1"}) {
        ScopedEnv env("UCX_RC_MLX5_BF_COPY_MODE", word);
        uct_iface_config_t *config;
        const auto lines = logged([&] {
            EXPECT_EQ(UCS_ERR_INVALID_PARAM,
                      uct_md_iface_config_read(a->md, "rc_mlx5", nullptr, nullptr, &config));
        });
        ASSERT_EQ(1U, lines.size()) << joined(lines);
        EXPECT_PRED2(contains, lines[0], "BF_COPY_MODE");
    }
}

TEST_P(Mlx5, WithoutBlueFlameItRingsDoorbells)
{
    ScopedEnv env("MLX5_MODEL_BLUEFLAME", "0");
    open({{"MMIO_MODE", "bf_post"}});
    EXPECT_EQ(0U, growth(MLX5_MODEL_BLUEFLAME, [&] { send_singly(20, 8); }));
}

TEST_P(Mlx5, ThreadsWithoutThreadDomainsShareRegisters)
{
    Domain domain(RC_MLX5);
    verbs_of(domain)->alloc_td = nullptr;

    const auto run = [&](uct_iface_h iface) {
        std::vector<uint64_t> got;
        const auto keep = [](void *arg, void *data, size_t, unsigned) {
            static_cast<std::vector<uint64_t> *>(arg)->push_back(*static_cast<uint64_t *>(data));
            return UCS_OK;
        };
        uint8_t device[64], address[64];
        uct_iface_set_am_handler(iface, ID, keep, &got, 0);
        uct_iface_get_device_address(iface, (uct_device_addr_t *)device);
        uct_iface_get_address(iface, (uct_iface_addr_t *)address);

        uct_ep_params_t params{};
        params.field_mask =
            UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR;
        params.iface = iface;
        params.dev_addr = (uct_device_addr_t *)device;
        params.iface_addr = (uct_iface_addr_t *)address;
        std::vector<uct_ep_h> loops(24); /* more than there are registers */
        for (uct_ep_h &loop : loops) {
            ASSERT_EQ(UCS_OK, uct_ep_create(&params, &loop));
        }

        uint64_t sent = 0, total = 0;
        for (double end = now_s() + deadline_s(); got.size() < 2000 && now_s() < end;) {
            sent += sent < 2000 && uct_ep_am_short(loops[sent % 24], ID, sent, "", 0) == UCS_OK;
            uct_iface_progress(iface);
        }
        for (uint64_t each : got) {
            total += each;
        }
        EXPECT_EQ(2000U * 1999 / 2, total);
        uct_iface_close(iface);
    };

    uct_iface_h first, second;
    check(domain.open_iface({}, {}, &first));
    check(domain.open_iface({}, {}, &second));
    EXPECT_EQ(0U, growth(MLX5_MODEL_ERROR, [&] {
                  std::thread other(run, second);
                  run(first);
                  other.join();
              }));
}

TEST_P(Mlx5, ShortMessagesArriveInsideCqesOfEitherSize)
{
    for (size_t cqe_size : {64, 128}) {
        ScopedEnv env("MLX5_CQE_SIZE", std::to_string(cqe_size).c_str());
        open(TINY);
        EXPECT_EQ(cqe_size / 2, growth(MLX5_MODEL_CQE_SCATTER, [&] {
                      for (size_t length = 0; length < 100; length++) {
                          send_singly(1, length);
                      }
                  }));
    }
}

/* The driver reads results only from its buffers. An atomic's result in a CQE is big-endian. */
TEST_P(Mlx5, ResultsNeverArriveInsideCqes)
{
    Region word(*b, pattern(8, 1)), copy(*a, blank(8));
    uint64_t old = 0;
    const auto fetch = [&] {
        check(finish([&](uct_completion_t *comp) {
            return uct_ep_get_zcopy(ep, copy.iov(0, 8).data(), 1, word.address, word.rkey, comp);
        }));
        check(finish([&](uct_completion_t *comp) {
            return uct_ep_atomic_cswap64(ep, 0, 0, word.address, word.rkey, &old, comp);
        }));
    };
    EXPECT_EQ(0U, growth(MLX5_MODEL_CQE_SCATTER, fetch));
    EXPECT_BYTES(pattern(8, 1), copy.content());
    EXPECT_BYTES(pattern(8, 1), bytes_at(&old, sizeof(old)));
}

RUN_ON(Mlx5, RC_MLX5);

/* Copies, arithmetic, facts about the system, and topology on a made-up sysfs. */
#include "helpers.h"

#include <ucs/arch/cpu.h>
#include <ucs/sys/numa.h>
#include <ucs/sys/socket.h>
#include <ucs/sys/sys.h>
#include <ucs/sys/topo/base/topo.h>
#include <ucs/time/time.h>
#include <ucs/type/cpu_set.h>

#include <cfloat>
#include <cmath>

TEST(Copy, SmallOnesTouchExactlyTheirBytes)
{
    Bytes source = pattern(256, 1);

    ucs_copy_small(nullptr, nullptr, 0);
    for (size_t length = 0; length < 200; length++) {
        Bytes actual = blank(256), expected = actual;
        ucs_copy_small(&actual[3], &source[5], length);
        memcpy(&expected[3], &source[5], length);
        ASSERT_EQ(difference(expected, actual), "") << length;
    }
}

TEST(Copy, ByVectorsIsExactAroundEachPiece)
{
    Bytes source = pattern(8300, 4);

    for (size_t length : {0, 1, 2047, 2048, 2049, 4095, 4096, 4097, 8256}) {
        Bytes actual = blank(8300), expected = actual;
        ucs_copy_by_vectors(&actual[3], &source[5], length);
        memcpy(&expected[3], &source[5], length);
        ASSERT_EQ(difference(expected, actual), "") << length;
    }
}

TEST(Copy, AStreamingCopyIsExactAtEveryAlignment)
{
    Bytes source = pattern(400, 3);

    for (size_t offset = 0; offset < 64; offset++) {
        for (size_t length = 64; length < 330; length++) {
            Bytes actual = blank(400), expected = actual;
            ucs_copy_streaming(&actual[offset], &source[5], length);
            memcpy(&expected[offset], &source[5], length);
            ASSERT_EQ(difference(expected, actual), "") << offset << " " << length;
        }
    }
}

TEST(Copy, ABlockGoesToTheDeviceFromAnyAddress)
{
    alignas(64) uint8_t device[192] = {};
    Bytes source = pattern(65, 2), expected(192);

    ucs_fence_wc_start();
    ucs_copy_to_device_64(device + 64, &source[1], false);
    ucs_fence_wc_flush();
    memcpy(&expected[64], &source[1], 64);
    EXPECT_EQ(difference(expected, bytes_at(device, sizeof(device))), "");
}

TEST(Bits, HoldAtTheEdges)
{
    std::vector<int> bits;
    ucs_cpu_set_t cpus;
    int bit;

    ucs_for_each_bit (bit, UCS_BIT(63) | 5) {
        bits.push_back(bit);
    }
    EXPECT_EQ(bits, (std::vector<int>{0, 2, 63}));
    EXPECT_EQ(UCS_MASK(0), 0u);
    EXPECT_EQ(UCS_MASK(64), UINT64_MAX);
    EXPECT_EQ(ucs_align_up(65, 64), 128u);
    EXPECT_EQ(ucs_roundup_pow2(64), 64u);
    EXPECT_EQ(ucs_roundup_pow2(65), 128u);

    UCS_CPU_ZERO(&cpus);
    UCS_CPU_SET(70, &cpus);
    UCS_CPU_SET(70, &cpus);
    UCS_CPU_CLR(71, &cpus);
    UCS_CPU_SET(UCS_CPU_SETSIZE, &cpus);
    EXPECT_EQ(cpus.ucs_bits[1], 64u);
}

TEST(Status, TravelsInAPointerAndHasAText)
{
    int object;

    EXPECT_EQ(UCS_PTR_STATUS(UCS_STATUS_PTR(UCS_OK)), UCS_OK);
    EXPECT_EQ(UCS_PTR_STATUS(&object), UCS_INPROGRESS);
    EXPECT_EQ(UCS_PTR_STATUS(UCS_STATUS_PTR(UCS_ERR_LAST)), UCS_ERR_LAST);
    EXPECT_STREQ(ucs_status_string(ucs_status_from_errno(ECONNREFUSED)),
                 "Destination is unreachable");
    EXPECT_STREQ(ucs_status_string(UCS_ERR_LAST), "Unknown error");
    for (int error = -1; error < 200; error++) {
        EXPECT_LT(ucs_status_from_errno(error), UCS_ERR_NO_RESOURCE) << error;
    }
}

TEST(Sys, TheChecksumIsCrc32c)
{
    EXPECT_EQ(ucs_checksum32(ucs_checksum32(0, "1234", 4), "56789", 5), 0xe3069283);
}

TEST(Sys, ClocksAgree)
{
    ucs_time_t coarse = ucs_time_coarse_ns(), fine = ucs_time_now_ns();

    EXPECT_LE(coarse, fine);
    EXPECT_TRUE(eventually([&] { return ucs_time_coarse_ns() > fine; }));
    EXPECT_EQ(ucs_time_from_sec(0.5), 500 * UCS_NSEC_PER_MSEC);
    EXPECT_EQ(ucs_time_from_sec(INFINITY), UCS_TIME_INFINITY);
}

TEST(Sys, AChildSharesTheHostButNotRandomNumbers)
{
    auto facts = [] {
        ucs_identity_t identity{};
        EXPECT_EQ(UCS_OK, ucs_sys_identify(&identity));
        return std::array<uint64_t, 3>{identity.host, identity.pid_ns, ucs_sys_random64()};
    };
    Child child([&](const Channel &parent) {
        parent.send(bytes_at(facts().data(), 24));
        return true;
    });
    Bytes ours = bytes_at(facts().data(), 24), theirs = child.channel.receive();

    EXPECT_EQ(slice(ours, 0, 16), slice(theirs, 0, 16));
    EXPECT_NE(ours, theirs);
}

TEST(Sys, ReadsSmallFiles)
{
    ScratchDir dir;
    long number = 0;
    char text[4];

    dir.write("hex", "0x15b3\n");
    dir.write("word", "12 monkeys\n");
    EXPECT_EQ(ucs_sys_read_number(&number, "%s/hex", dir.path.c_str()), UCS_OK);
    EXPECT_EQ(ucs_sys_read_number(&number, "%s/word", dir.path.c_str()), UCS_ERR_INVALID_PARAM);
    EXPECT_EQ(ucs_sys_read_number(&number, "%s/none", dir.path.c_str()), UCS_ERR_NO_ELEM);
    EXPECT_EQ(number, 0x15b3);
    EXPECT_EQ(ucs_sys_read_file(text, sizeof(text), "%s/word", dir.path.c_str()), 2);
    EXPECT_STREQ(text, "12");
}

TEST(Topology, FindsFunctionsAndRanksPaths)
{
    ScratchDir sysfs;
    auto add = [&](const char *name, const std::string &path, const char *node) {
        sysfs.write(path + "/numa_node", node);
        return ucs_topo_get_sysfs_dev(
            name, sysfs.write(path + "/net/" + name + "/mtu", "1500").c_str(), 1);
    };
    ucs_sys_device_t nic = add("nic", "pci7777:00/7777:00:01.0/7777:01:00.0", "0");
    auto distance_to = [&](ucs_sys_device_t other) {
        ucs_sys_dev_distance_t distance;
        require(ucs_topo_get_distance(nic, other, &distance) == UCS_OK, "distance");
        return distance.latency;
    };

    double same_switch = distance_to(add("twin", "pci7777:00/7777:00:01.0/7777:01:00.1", "0"));
    double same_node = distance_to(add("near", "pci7777:00/7777:00:02.0/7777:02:00.0", "0"));
    ucs_sys_device_t far = add("far", "pci7777:80/7777:80:01.0", "1");
    EXPECT_EQ(same_switch, 0);
    EXPECT_LT(same_switch, same_node);
    EXPECT_LT(same_node, distance_to(far));
    EXPECT_EQ(distance_to(UCS_SYS_DEVICE_ID_UNKNOWN), 0);
    EXPECT_EQ(ucs_topo_sys_device_get_numa_node(far), 1);

    char name[UCS_SYS_BDF_NAME_MAX];
    ucs_sys_bus_id_t bus_id = {0x7777, 1, 0, 0};
    ucs_sys_device_t found;
    EXPECT_EQ(ucs_topo_find_device_by_bus_id(&bus_id, &found), UCS_OK);
    EXPECT_EQ(found, nic);
    EXPECT_EQ(add("alias", "pci7777:00/7777:00:01.0/7777:01:00.0", "0"), nic);
    EXPECT_STREQ(ucs_topo_sys_device_get_name(nic), "nic");
    EXPECT_STREQ(ucs_topo_sys_device_bdf_name(nic, name, sizeof(name)), "7777:01:00.0");
    EXPECT_EQ(add("lo", "virtual", "0"), UCS_SYS_DEVICE_ID_UNKNOWN);

    ucs_sys_dev_distance_t memory;
    ucs_topo_get_memory_distance(UCS_SYS_DEVICE_ID_UNKNOWN, &memory);
    EXPECT_EQ(memory.bandwidth, INFINITY);
}

TEST(Topology, KnowsTheSpeedOfALink)
{
    ScratchDir sysfs;
    std::string device = sysfs.write("7777:03:00.0/current_link_width", "16\n");

    EXPECT_EQ(ucs_topo_get_pci_bw("nic", device.c_str()), DBL_MAX);
    sysfs.write("7777:03:00.0/current_link_speed", "16.0 GT/s PCIe\n");
    EXPECT_NEAR(ucs_topo_get_pci_bw("nic", device.c_str()), 28.6e9, 0.1e9);
}

TEST(Topology, ReadsTheLocalCpusOfADevice)
{
#ifndef HAVE_LIBNUMA
    GTEST_SKIP() << "this build has no libnuma";
#endif
    ScratchDir sysfs;
    auto cpus_of = [&](const char *file, const std::string &mask) {
        std::vector<int> members;
        ucs_cpu_set_t cpus = {{UCS_BIT(9)}};

        ucs_numa_read_local_cpus(sysfs.write(file, mask + "\n").c_str(), &cpus);
        for (int cpu = 0; cpu < UCS_CPU_SETSIZE; cpu++) {
            if (ucs_cpu_is_set(cpu, &cpus)) {
                members.push_back(cpu);
            }
        }
        return members;
    };
    std::string beyond_the_set = "1";
    for (int word = 0; word < UCS_CPU_SETSIZE / 32; word++) {
        beyond_the_set += ",00000000";
    }

    EXPECT_EQ(cpus_of("another_file", "3"), (std::vector<int>{9}));
    EXPECT_EQ(cpus_of("local_cpus", "3"), (std::vector<int>{0, 1}));
    EXPECT_EQ(cpus_of("local_cpus", "01,00000004"), (std::vector<int>{2, 32}));
    EXPECT_EQ(cpus_of("local_cpus", "2,80000000,00000001"), (std::vector<int>{0, 63, 65}));
    EXPECT_EQ(cpus_of("local_cpus", beyond_the_set + ",00000010"), (std::vector<int>{4}));
}

TEST(Subnet, IsComparedBitByBit)
{
    const uint8_t a[] = {192, 0, 2, 0x40}, b[] = {192, 0, 2, 0x60};

    for (unsigned bits = 0; bits <= 32; bits++) {
        EXPECT_EQ(ucs_is_same_subnet(a, b, bits), bits <= 26) << bits;
        EXPECT_TRUE(ucs_is_same_subnet(a, a, bits)) << bits;
    }
}

#include "links.h"
#include "foreign.h"

#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <linux/tcp.h>
#include <linux/userfaultfd.h>
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <utility>

/* This process's own tcp connections, each with its local address. */
static std::vector<std::pair<int, uint32_t>> connections()
{
    std::vector<std::pair<int, uint32_t>> list;
    for (const auto &entry : std::filesystem::directory_iterator("/proc/self/fd")) {
        int fd = std::stoi(entry.path().filename());
        sockaddr_in address = {};
        socklen_t length = sizeof(address);
        auto *any = reinterpret_cast<sockaddr *>(&address);
        if (getpeername(fd, any, &length) == 0 && address.sin_family == AF_INET &&
            getsockname(fd, any, &length) == 0) {
            list.emplace_back(fd, ntohl(address.sin_addr.s_addr));
        }
    }
    return list;
}

uint64_t tcp_segments()
{
    uint64_t sum = 0;
    for (const auto &connection : connections()) {
        tcp_info info = {};
        socklen_t length = sizeof(info);
        getsockopt(connection.first, IPPROTO_TCP, TCP_INFO, &info, &length);
        sum += info.tcpi_data_segs_out - info.tcpi_total_retrans;
    }
    return sum;
}

static bool can_cache_registrations()
{
    const int fd = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY));
    return fd >= 0 && close(fd) == 0;
}

void Links::SetUp()
{
    Unopened::SetUp();
    if (IsSkipped()) {
        return;
    }
    SKIP_ON_STOCK("has other rails, and no signals");
    if (over_rdma() && model == nullptr) {
        GTEST_SKIP() << "it needs the mlx5 model";
    }
    if (has_two_rails() && over_rdma() && !can_cache_registrations()) {
        GTEST_SKIP() << "without userfaultfd, pinning costs more than a second NIC saves";
    }
}

void Links::TearDown()
{
    mend();
    if (model != nullptr) {
        model->fail_wqe(0, MLX5_MODEL_ANY, 0);
        model->hold_answers(false);
        model->set_atomics(MLX5_MODEL_ANY);
    }
    Unopened::TearDown();
}

void Links::open_with(const Settings &settings)
{
    a = &add_node(GetParam().with(settings), options);
    b = over("self") ? a : &add_node(far_side().with(settings), options);
    ep = a->connect(*b);
}

void Links::open_forcing(const Protocol &protocol)
{
    a = &add_node(GetParam().with(protocol), options);
    b = over("self") ? a : &add_node(far_side().with(protocol), options);
    ep = a->connect(*b);
}

int Links::link_of(ucp_ep_h ep, unsigned lane)
{
    ucp_transport_entry_t entries[8];
    auto attr = masked<ucp_ep_attr_t>(UCP_EP_ATTR_FIELD_TRANSPORTS);
    attr.transports = {entries, std::size(entries), sizeof(entries[0])};
    ok(ucp_ep_query(ep, &attr));
    require(lane < attr.transports.num_entries, "the endpoint has the lane");
    const std::string device = entries[lane].device_name;
    return device == "a1" || device == "b1" || device == "mlx5_1:1";
}

void Links::warm_up()
{
    const uint64_t before[] = {bytes_on(0), bytes_on(1)};
    const Sides sides = std::exchange(foreign_sides, NEITHER); /* only host memory is striped */
    Window window(*b, ep, MiB);
    until([&] {
        round_trip(ep, window, MiB);
        transfer(ep, *b, MiB);
        return bytes_on(0) - before[0] > MiB / 4 && bytes_on(1) - before[1] > MiB / 4;
    });
    foreign_sides = sides;
}

uint64_t Links::bytes_on(int link) const
{
    if (over_rdma()) {
        return model->count(link, MLX5_MODEL_SEND_BYTES) +
               model->count(link, MLX5_MODEL_WRITE_BYTES) +
               model->count(link, MLX5_MODEL_READ_BYTES);
    }
    uint64_t sum = 0;
    for (const char *end : {"a", "b"}) {
        uint64_t sent = 0;
        std::ifstream("/sys/class/net/" + (end + std::to_string(link)) + "/statistics/tx_bytes") >>
            sent;
        sum += sent;
    }
    return sum;
}

uint64_t Links::count(mlx5_model_count which) const
{
    return model->count(MLX5_MODEL_ANY, which);
}

uint64_t Links::doorbells() const
{
    return count(MLX5_MODEL_DOORBELL) + count(MLX5_MODEL_BLUEFLAME);
}

void Links::set_link(const char *verb, int link) const
{
    std::string command = std::string("\"$TEST_LINKS\" ") + verb + " " + std::to_string(link);
    require(system(command.c_str()) == 0, "the link can be changed");
}

void Links::cut(int link)
{
    over_rdma() ? model->set_link(link, false) : set_link("cut", link);
    repairs.emplace_back(
        [this, link] { over_rdma() ? model->set_link(link, true) : set_link("mend", link); });
}

void Links::reset(int link)
{
    constexpr uint32_t SUBNETS[] = {0xc6336400, 0xcb007100};

    if (over_rdma()) {
        cut(link); /* which is quick, with a timeout as short as ours */
        return;
    }
    for (const auto &[fd, address] : connections()) {
        const sockaddr nobody = {AF_UNSPEC, {}};
        if ((address & ~0xffU) == SUBNETS[link]) {
            require(::connect(fd, &nobody, sizeof(nobody)) == 0, "a connection can be aborted");
        }
    }
}

void Links::delay(int link)
{
    over_rdma() ? model->delay_sends(link, 300) : set_link("delay", link);
    repairs.emplace_back(
        [this, link] { over_rdma() ? model->delay_sends(link, 0) : set_link("hasten", link); });
}

void Links::mend()
{
    for (; !repairs.empty(); repairs.pop_back()) {
        repairs.back()();
    }
}

/* What the tests of tcp's connections and of its sends share. */
#pragma once

#include "harness.h"

extern "C" {
#include <uct/tcp/tcp.h>
}

#include <deque>
#include <unistd.h>

/* This thread's calls of send(), and its calls of recv() and epoll_wait(). See tcp_calls.cc. */
extern thread_local unsigned sends, polls;

template <typename Value> Bytes bytes_of(const Value &value)
{
    return bytes_at(&value, sizeof(value));
}

inline Bytes operator+(Bytes first, const Bytes &second)
{
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

inline Bytes frame(const Bytes &message)
{
    return bytes_of(uct_tcp_frame(ID, message.size())) + message + Bytes(-message.size() % 8);
}

inline uct_tcp_iface_t *inside(const Node &node)
{
    return reinterpret_cast<uct_tcp_iface_t *>(node.iface);
}

inline ucs_status_t ep_send(uct_ep_h ep, const Bytes &header, const Bytes &body,
                            uct_completion_t *comp)
{
    return uct_base_iface(ep->iface)->driver->ep_send(ep, ID, header.data(), header.size(),
                                                      body.data(), body.size(), comp);
}

/* A bare socket on loopback. */
struct Socket {
    Socket() = default;
    explicit Socket(int fd) : fd(fd)
    {
    }
    Socket(const Socket &) = delete;
    ~Socket()
    {
        close(fd);
    }
    void connect(uint16_t port)
    {
        address.sin_port = htons(port);
        require(::connect(fd, (sockaddr *)&address, sizeof(address)) == 0, "the port is open");
    }
    uint16_t listen(int backlog)
    {
        socklen_t size = sizeof(address);
        require(bind(fd, (sockaddr *)&address, size) == 0 && ::listen(fd, backlog) == 0 &&
                    getsockname(fd, (sockaddr *)&address, &size) == 0,
                "a port is free");
        return ntohs(address.sin_port);
    }
    void write(const Bytes &data) const
    {
        Channel{fd}.send(data);
    }

    int fd = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
};

/* Joins the long messages that a node receives. With a step, it places so much at a time. */
struct Assembler {
    Assembler(Node &node, size_t step) : step(step)
    {
        current = this;
        node.handler = [this](uint8_t id, void *data, size_t size) {
            if (data == scratch.data()) {
                placed += size;
            } else {
                EXPECT_EQ(0U, (uintptr_t)data % 8);
            }
            if (id != UCT_AM_ID_BODY) {
                messages.emplace_back();
            }
            messages.back() = std::move(messages.back()) + bytes_at(data, size);
            total += size;
        };
        node.base()->receiver.place_body = [](void *, uct_ep_h, size_t *size) -> void * {
            if (current->step == 0 || ++current->asked % 5 == 0) {
                return nullptr;
            }
            *size = std::min(*size, current->step);
            return current->scratch.data();
        };
    }

    static inline Assembler *current;
    size_t step, asked = 0, placed = 0, total = 0;
    Bytes scratch = blank(MiB);
    std::vector<Bytes> messages;
};

class TcpPair : public Pair
{
protected:
    void connect_now()
    {
        send_numbered(ep, 0, 1);
        expect_numbered(*b, 1);
    }

    /* Sends 8 bytes with a completion of its own. */
    ucs_status_t post(uct_ep_h on)
    {
        return ep_send(on, payloads.emplace_back(pattern(8, payloads.size())), {},
                       &comps.emplace_back());
    }

    std::deque<Completion> comps;
    std::deque<Bytes> payloads;
};

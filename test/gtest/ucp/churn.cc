/* A seeded mix of every kind of operation among a few nodes, while endpoints and workers come and
 * go, much of it from inside callbacks. With an even seed, a worker progresses only when woken.
 *
 *   TEST_CHURN_SEEDS  FIRST-LAST: run these seeds, and show the log */
#include "harness.h"

#include <algorithm>
#include <list>
#include <random>
#include <utility>

namespace
{

constexpr size_t NODES = 4, STEPS = 400, MOST_OPEN = 12, MOST_NESTED = 3;
constexpr size_t LARGEST = 300 * KiB, STREAM_BYTES = 2 * MiB;

/* A window is a counter, bytes that only get read, and slots that one put at a time is given. */
constexpr size_t SLOTS = 4, READABLE = 8, FIRST_SLOT = READABLE + LARGEST;

enum class Manner {
    GENTLE, /* only flushing closes, so everything must succeed and arrive */
    ROUGH,  /* anything may fail, but what succeeds is right, and nothing is left hanging */
    WATCHED /* the same, with error handlers */
};

class Mix;

struct Rendezvous {
    void *descriptor;
    size_t length, seed;
};

struct Host {
    Mix *mix = nullptr;
    Node *node = nullptr;
    std::unique_ptr<Window> window;
    std::vector<size_t> free_slots;
    std::vector<Rendezvous> kept; /* active messages that are still to be fetched */
    uint64_t adds = 0;
    unsigned life = 0;   /* how many workers it has had before this one */
    unsigned inside = 0; /* calls and callbacks of its worker that are under way */
    bool is_dying = false, is_armed = false;
};

struct Link {
    Host *from, *to;
    unsigned to_life;
    ucp_tag_t id;          /* the high half of its tags; the low half counts its messages */
    ucp_ep_h ep = nullptr; /* until it is closed */
    ucp_rkey_h key = nullptr;
    std::vector<size_t> tagged = {}; /* the sizes sent */
    size_t receives = 0, streamed_out = 0, streamed_in = 0;
    int failures = 0;
};

struct Job {
    enum Kind {
        ACTIVE, /* ends without any further step of ours */
        TAG_RECEIVE,
        STREAM_RECEIVE
    };

    Op op;
    Kind kind = ACTIVE;
    Host *host = nullptr;
    Bytes bytes;
    std::function<void(Job &)> on_success;
    int endings = 0;
};

class Mix
{
public:
    Mix(const Transport &transport, Manner manner, unsigned seed)
        : manner(manner), sleeps(seed % 2 == 0), random(seed)
    {
        options.context.features |= sleeps ? UCP_FEATURE_WAKEUP : 0;
        for (Host &host : hosts) {
            host.mix = this;
            host.node = &add_node(transport, options);
            host.window =
                std::make_unique<Window>(*host.node, nullptr, FIRST_SLOT + SLOTS * LARGEST,
                                         &host == hosts ? UCP_MEM_MAP_ALLOCATE : 0);
            host.window->write(0, Bytes(READABLE));
            host.window->write(READABLE, pattern(LARGEST, 0));
            for (size_t i = 0; i < SLOTS; i++) {
                host.free_slots.push_back(FIRST_SLOT + i * LARGEST);
            }
            host.node->paused = true; /* we progress it ourselves */
            set_am_handler(host);
        }
    }

    void run()
    {
        for (size_t step = 0; step < STEPS; step++) {
            act();
        }
        is_ending = true;
        drain();
        for (Link &link : links) {
            close(link, false);
        }
        wait([this] { return pending(Job::ACTIVE) + pending(Job::STREAM_RECEIVE) == 0; });
        for (Host &host : hosts) {
            cancel_receives(host);
            expect(manner != Manner::GENTLE ||
                       host.window->read(0, 8) == bytes_at(&host.adds, sizeof(host.adds)),
                   "every atomic counts once");
        }
        wait([this] { return pending(Job::TAG_RECEIVE) == 0; });
        for (Host &host : hosts) {
            host.node->paused = false;
        }
        settle();
        for (const Job &job : jobs) {
            expect(job.endings == 1, "a request completes once");
        }
        for (Link &link : links) {
            ucp_rkey_destroy(link.key);
        }
    }

    Lines faults; /* collected, since an exception must not pass through the library */

private:
    struct Inside {
        explicit Inside(Host &host) : host(host)
        {
            host.inside++;
        }
        Inside(const Inside &) = delete;
        ~Inside()
        {
            host.inside--;
        }
        Host &host;
    };

    void expect(bool condition, const std::string &what)
    {
        if (!condition) {
            faults.push_back("expected that " + what);
        }
    }

    size_t below(size_t limit)
    {
        return random() % limit;
    }

    size_t any_size()
    {
        const size_t limits[] = {2, 64, 64, 2 * KiB, 20 * KiB, 80 * KiB, LARGEST};
        return below(limits[below(std::size(limits))]);
    }

    size_t pending(Job::Kind kind, const Host *host = nullptr) const
    {
        return std::count_if(jobs.begin(), jobs.end(), [&](const Job &job) {
            return job.endings == 0 && job.kind == kind && (host == nullptr || job.host == host);
        });
    }

    void advance(Host &host)
    {
        ucp_worker_h worker = host.node->worker;
        int fd = -1;
        if (!sleeps || host.inside > 0) {
            ucp_worker_progress(worker);
        } else if (ucp_worker_get_efd(worker, &fd) == UCS_OK &&
                   (!host.is_armed || is_readable(fd, 0))) {
            host.is_armed = ucp_worker_progress(worker) == 0 && ucp_worker_arm(worker) == UCS_OK;
        }
    }

    void wait(const std::function<bool()> &condition, Where at = {})
    {
        until(
            [&] {
                for (Host &host : hosts) {
                    advance(host);
                }
                return condition();
            },
            at);
    }

    void start(Host &host, Bytes bytes, const std::function<void(Op &, Bytes &)> &call,
               std::function<void(Job &)> on_success = {}, Job::Kind kind = Job::ACTIVE)
    {
        Inside inside(host);
        Job &job = jobs.emplace_back();
        job.kind = kind;
        job.host = &host;
        job.bytes = std::move(bytes);
        job.on_success = std::move(on_success);
        job.op.then([this, &job] {
            Inside inside(*job.host);
            end(job);
            if (job.op.request != nullptr) {
                ucp_request_free(job.op.request);
            }
            act_in_callback();
        });
        call(job.op, job.bytes);
        if (job.op.request == nullptr) {
            end(job);
        }
    }

    /* The buffer is spoilt and freed, so that a late reader or writer shows. */
    void end(Job &job)
    {
        ucs_status_t status = job.op.status;
        job.endings++;
        if (status == UCS_OK && job.on_success) {
            job.on_success(job);
        }
        expect(status == UCS_OK || manner != Manner::GENTLE ||
                   (job.kind == Job::STREAM_RECEIVE && status == UCS_ERR_CANCELED),
               std::string("nothing fails, but got: ") + ucs_status_string(status));
        std::fill(job.bytes.begin(), job.bytes.end(), JUNK);
        job.bytes = Bytes();
    }

    void connect(Host &from, Host &to)
    {
        Link &link = links.emplace_back(Link{&from, &to, to.life, links.size() << 32});
        Bytes address = to.node->address();
        ucp_ep_params_t params = to_address(address.data());
        if (manner == Manner::WATCHED) {
            params.field_mask |=
                UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
            params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
            params.err_handler = {on_failure, &link};
        }
        if (from.node->try_connect(params, &link.ep) != UCS_OK) {
            expect(from.is_dying, "an endpoint can be made");
            links.pop_back();
            return;
        }
        Bytes key = packed_key(to.node->context, to.window->memh);
        expect(ucp_ep_rkey_unpack(link.ep, key.data(), &link.key) == UCS_OK, "a key unpacks");
    }

    static void on_failure(void *arg, ucp_ep_h ep, ucs_status_t)
    {
        Link &link = *static_cast<Link *>(arg);
        Mix &mix = *link.from->mix;
        Inside inside(*link.from);
        mix.expect(ep == link.ep && link.failures++ == 0, "an open endpoint fails once");
        if (mix.below(4) > 0) {
            mix.close(link, mix.below(2));
        }
        mix.act_in_callback();
    }

    void close(Link &link, bool by_force)
    {
        if (ucp_ep_h ep = std::exchange(link.ep, nullptr)) {
            start(*link.from, {}, [&](Op &op, Bytes &) {
                op.flags(by_force ? UCP_EP_CLOSE_FLAG_FORCE : 0).close(*link.from->node, ep);
            });
        }
    }

    /* The newest first, lest a callback's progress give one an earlier receive's message. */
    void cancel_receives(Host &host)
    {
        for (auto job = jobs.rbegin(); job != jobs.rend(); ++job) {
            if (job->host == &host && job->kind == Job::TAG_RECEIVE && job->endings == 0) {
                ucp_request_cancel(host.node->worker, job->op.request);
            }
        }
    }

    void replace_worker(Host &host)
    {
        Inside inside(host);
        host.is_dying = true;
        cancel_receives(host);
        ucp_worker_destroy(host.node->worker);
        for (Job::Kind kind : {Job::ACTIVE, Job::TAG_RECEIVE, Job::STREAM_RECEIVE}) {
            expect(pending(kind, &host) == 0, "a worker's requests end with it");
        }
        for (Link &link : links) {
            link.ep = link.from == &host ? nullptr : link.ep;
        }
        host.node->eps.clear();
        host.kept.clear();
        host.life++;
        host.is_dying = host.is_armed = false;
        ok(ucp_worker_create(host.node->context, &options.worker, &host.node->worker));
        set_am_handler(host);
    }

    void send_tagged(Link &link)
    {
        ucp_tag_t tag = link.id + link.tagged.size();
        size_t size = link.tagged.emplace_back(any_size());
        start(*link.from, pattern(size, tag), [&](Op &op, Bytes &bytes) {
            below(4) > 0 ? op.send(link.ep, bytes, tag) : op.send_sync(link.ep, bytes, tag);
        });
    }

    /* Takes any message of the link, which must be the next one unless some may have been lost. */
    bool receive_tagged(Link &link)
    {
        if (link.receives == link.tagged.size() || link.to_life != link.to->life ||
            link.to->is_dying) {
            return false;
        }
        size_t index = link.receives++;
        auto check = [this, &link, index](Job &job) {
            auto [tag, length] = job.op.info;
            expect(tag == link.id + index || (manner != Manner::GENTLE && tag > link.id + index),
                   "messages match in order");
            expect(length == link.tagged[tag - link.id] &&
                       slice(job.bytes, 0, length) == pattern(length, tag),
                   "a tagged message is whole");
        };
        start(
            *link.to, blank(link.tagged[index]),
            [&](Op &op, Bytes &bytes) { op.recv(*link.to->node, bytes, link.id, EXACT << 32); },
            check, Job::TAG_RECEIVE);
        return true;
    }

    void send_active(Host &host, ucp_ep_h ep, bool wants_reply)
    {
        const Bytes &header = headers.emplace_back(Bytes(1 + below(40), uint8_t(below(256))));
        start(host, pattern(any_size(), header[0]), [&](Op &op, Bytes &bytes) {
            op.flags(wants_reply ? UCP_AM_SEND_FLAG_REPLY : 0).am_send(ep, 0, header, bytes);
        });
    }

    void set_am_handler(Host &host)
    {
        auto param = masked<ucp_am_handler_param_t>(UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_ARG);
        param.id = 0;
        param.arg = &host;
        param.cb = [](void *arg, const void *header, size_t, void *data, size_t length,
                      const ucp_am_recv_param_t *param) {
            Host &host = *static_cast<Host *>(arg);
            return host.mix->on_active(host, *static_cast<const uint8_t *>(header), data, length,
                                       *param);
        };
        ok(ucp_worker_set_am_recv_handler(host.node->worker, &param));
    }

    ucs_status_t on_active(Host &host, size_t seed, void *data, size_t length,
                           const ucp_am_recv_param_t &param)
    {
        Inside inside(host);
        bool is_rendezvous = param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
        if (is_rendezvous) {
            host.kept.push_back({data, length, seed});
        } else {
            check_active(bytes_at(data, length), seed);
        }
        if ((param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) && manner != Manner::GENTLE &&
            !is_ending) {
            send_active(host, param.reply_ep, false);
        }
        if (below(2) > 0) {
            fetch_active(host);
        }
        act_in_callback();
        return is_rendezvous ? UCS_INPROGRESS : UCS_OK;
    }

    void check_active(const Bytes &bytes, size_t seed)
    {
        expect(bytes == pattern(bytes.size(), seed), "an active message is whole");
        actives_arrived++;
    }

    bool fetch_active(Host &host)
    {
        if (host.kept.empty()) {
            return false;
        }
        auto kept = host.kept.back();
        host.kept.pop_back();
        start(
            host, blank(kept.length),
            [&](Op &op, Bytes &bytes) { op.am_recv(*host.node, kept.descriptor, bytes); },
            [this, kept](Job &job) { check_active(job.bytes, kept.seed); });
        return true;
    }

    /* Every stream is the same bytes, so it does not matter which endpoints are paired. */
    void send_stream(Link &link)
    {
        size_t size = std::min(any_size(), STREAM_BYTES - link.streamed_out);
        link.streamed_out += size;
        start(*link.from, slice(stream, link.streamed_out - size, size),
              [&](Op &op, Bytes &bytes) { op.stream_send(link.ep, bytes); });
    }

    void receive_stream(Link &link)
    {
        auto check = [this, &link](Job &job) {
            size_t length = job.op.info.length;
            expect(slice(job.bytes, 0, length) == slice(stream, link.streamed_in, length),
                   "a stream has no gaps");
            link.streamed_in += length;
        };
        start(
            *link.from, blank(1 + any_size()),
            [&](Op &op, Bytes &bytes) { op.stream_recv(link.ep, bytes); }, check,
            Job::STREAM_RECEIVE);
    }

    void get(Link &link, size_t offset, const Bytes &expected, const std::function<void()> &then)
    {
        start(
            *link.from, blank(expected.size()),
            [&](Op &op, Bytes &bytes) {
                op.get(link.ep, bytes, link.to->window->at(offset), link.key);
            },
            [this, expected, then](Job &job) {
                expect(job.bytes == expected, "a get sees what was put before the fence");
                then();
            });
    }

    /* After a failure the slot is not used again, since the put may yet land. */
    void put_and_check(Link &link)
    {
        Host &to = *link.to;
        if (to.free_slots.empty()) {
            return;
        }
        size_t slot = to.free_slots.back();
        to.free_slots.pop_back();
        Bytes sent = pattern(1 + any_size(), below(1000));
        start(*link.from, sent,
              [&](Op &op, Bytes &bytes) { op.put(link.ep, bytes, to.window->at(slot), link.key); });

        if (below(2) > 0) {
            ucp_worker_fence(link.from->node->worker);
            get(link, slot, sent, [&to, slot] { to.free_slots.push_back(slot); });
            return;
        }
        bool whole_worker = below(2) > 0 && manner == Manner::GENTLE;
        start(
            *link.from, {},
            [&](Op &op, Bytes &) { whole_worker ? op.flush(*link.from->node) : op.flush(link.ep); },
            [this, &to, slot, sent](Job &) {
                if (manner == Manner::GENTLE) {
                    expect(to.window->read(slot, sent.size()) == sent, "a flushed put is there");
                    to.free_slots.push_back(slot);
                }
            });
    }

    void add(Link &link)
    {
        static const uint64_t one = 1;
        link.to->adds++;
        start(*link.from, blank(below(2) * 8), [&](Op &op, Bytes &reply) {
            op.atomic(link.ep, UCP_ATOMIC_OP_ADD, 8, &one, reply.empty() ? nullptr : reply.data(),
                      link.to->window->at(), link.key);
        });
    }

    void act_on(Link &link)
    {
        switch (below(12)) {
        case 0:
            return close(link, manner != Manner::GENTLE && below(2) > 0);
        case 1:
        case 2:
            return send_active(*link.from, link.ep, below(2) > 0);
        case 3:
            return send_stream(link);
        case 4:
            return receive_stream(link);
        case 5:
            return put_and_check(link);
        case 6:
            return get(link, READABLE, slice(readable, 0, any_size()), [] {});
        case 7:
            return add(link);
        default:
            return send_tagged(link);
        }
    }

    void act()
    {
        Host &host = hosts[below(NODES)], &other = hosts[below(NODES)];
        std::vector<Link *> open;
        for (Link &link : links) {
            if (link.ep != nullptr) {
                open.push_back(&link);
            }
        }

        size_t choice = below(100);
        if (open.empty() || (choice < 8 && open.size() < MOST_OPEN)) {
            connect(host, other);
            if (below(2) > 0) {
                connect(other, host);
            }
        } else if (choice < 55) {
            act_on(*open[below(open.size())]);
        } else if (choice < 70) {
            for (size_t i = below(links.size()); i < links.size() && !receive_tagged(links[i]);) {
                i++;
            }
        } else if (choice < 73) {
            fetch_active(host);
        } else if (choice < 99) {
            advance(host);
        } else if (manner != Manner::GENTLE && host.inside == 0) {
            replace_worker(host);
        }
    }

    void act_in_callback()
    {
        if (!is_ending && nesting < MOST_NESTED && below(2) > 0) {
            nesting++;
            act();
            nesting--;
        }
    }

    /* Receives all that has been sent, and waits for all that can end. */
    void drain()
    {
        for (Link &link : links) {
            while (receive_tagged(link)) {
            }
        }
        wait([this] {
            for (Host &host : hosts) {
                while (fetch_active(host)) {
                }
            }
            return pending(Job::ACTIVE) == 0 &&
                   (manner != Manner::GENTLE || !faults.empty() ||
                    (pending(Job::TAG_RECEIVE) == 0 && actives_arrived == headers.size()));
        });
    }

    const Manner manner;
    const bool sleeps;
    Options options;
    const Bytes stream = pattern(STREAM_BYTES, 1), readable = pattern(LARGEST, 0);
    std::mt19937 random;
    Host hosts[NODES];
    std::deque<Link> links;
    std::list<Job> jobs;
    std::deque<Bytes> headers; /* of all active messages */
    size_t actives_arrived = 0, nesting = 0;
    bool is_ending = false;
};

class Churn : public Unopened
{
protected:
    void run(Manner manner)
    {
        SKIP_ON_STOCK("does not survive all that a callback may do here");
        const char *chosen = getenv("TEST_CHURN_SEEDS");
        unsigned first = 1, last = 2;
        if (chosen != nullptr) {
            char *rest;
            first = strtoul(chosen, &rest, 10);
            last = *rest == '-' ? strtoul(rest + 1, nullptr, 10) : first;
        }

        /* Over RDMA, a worker that has gone is found only by waiting for it. */
        Transport lanes = GetParam();
        if (over("rc_mlx5") && manner != Manner::GENTLE) {
            lanes.settings.emplace_back("RC_MLX5_CONNECT_TIMEOUT", "300ms");
            lanes.settings.emplace_back("RC_MLX5_TIMEOUT", "30ms");
        }

        for (unsigned seed = first; seed <= last; seed++) {
            /* A mix that fails is abandoned like its nodes, whose requests point into it. */
            auto *mix = new Mix(lanes, manner, seed);
            try {
                chosen != nullptr ? mix->run() : (void)logged([&] { mix->run(); });
            } catch (const std::exception &error) {
                mix->faults.emplace_back(error.what());
            }
            ASSERT_TRUE(mix->faults.empty()) << "seed " << seed << ":\n" << joined(mix->faults);
            delete mix;
            allow_rivals_of({RNDV_AM, RNDV_PUT, RNDV_BOTH}); /* the mix has every kind of send */
            remove_nodes();
        }
    }
};
RUN_OVER(Churn, only({"shm", "cma", "tcp", "rc_mlx5"}) + forcing(RNDV_BOTH, {"cma"}) +
                    forcing(RNDV_PUT, {"cma"}) + forcing(RNDV_AM, {"tcp"}));

TEST_P(Churn, OrderlyClosesLoseNothing)
{
    run(Manner::GENTLE);
}

TEST_P(Churn, ForcedClosesAndLostWorkersLeaveNothingHanging)
{
    run(Manner::ROUGH);
}

TEST_P(Churn, ErrorHandlersRunOnceAndMayDoAnything)
{
    run(Manner::WATCHED);
}

} // namespace

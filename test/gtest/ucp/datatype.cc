/* Datatypes: contiguous elements, lists of pieces, and the client's own packing. */
#include "harness.h"

#include <algorithm>

/* A generic datatype that keeps its bytes itself, so its buffer is NULL, as with MPI_BOTTOM. */
struct Generic {
    Generic()
    {
        ucp_generic_dt_ops_t ops;
        ops.start_pack = [](void *self, const void *, size_t count) { return start(self, count); };
        ops.start_unpack = [](void *self, void *, size_t count) { return start(self, count); };
        ops.packed_size = [](void *state) { return live(state).bytes.size(); };
        ops.pack = pack;
        ops.unpack = unpack;
        ops.finish = [](void *state) {
            Generic &self = live(state);
            self.finishes++;
            if (self.destroy_in_finish) {
                ucp_dt_destroy(self.type);
            }
        };
        ok(ucp_dt_create_generic(&ops, this, &type));
        explicit_bzero(&ops, sizeof(ops)); /* the library must have made a copy */
    }

    Generic(const Generic &) = delete;

    ~Generic()
    {
        if (!destroy_in_finish) {
            ucp_dt_destroy(type);
        }
    }

    static void *start(void *self, size_t count)
    {
        EXPECT_EQ(COUNT, count);
        static_cast<Generic *>(self)->starts++;
        return self;
    }

    static Generic &live(void *state)
    {
        Generic &self = *static_cast<Generic *>(state);
        EXPECT_GT(self.starts, self.finishes) << "the state is used after finish";
        return self;
    }

    /* Like a client that will not split an element, it may pack less than there is room for. */
    static size_t pack(void *state, size_t offset, void *destination, size_t room)
    {
        Generic &self = live(state);
        size_t size = self.bytes.size() - offset;
        if (size > room) {
            size = room > 12 ? room - room % 12 : room;
        }
        std::copy_n(self.bytes.begin() + offset, size, static_cast<uint8_t *>(destination));
        return size;
    }

    static ucs_status_t unpack(void *state, size_t offset, const void *source, size_t size)
    {
        Generic &self = live(state);
        if (offset + size > self.bytes.size()) {
            ADD_FAILURE() << "unpack goes beyond packed_size";
            return UCS_ERR_OUT_OF_RANGE;
        }
        std::copy_n(static_cast<const uint8_t *>(source), size, self.bytes.begin() + offset);
        return self.unpack_status;
    }

    Data data() const
    {
        return {nullptr, COUNT, type};
    }

    void expect_one_use(Where at = {}) const
    {
        require(starts == 1 && finishes == 1, "start and finish each run once", at);
    }

    static constexpr size_t COUNT = 3;
    ucp_datatype_t type = 0;
    Bytes bytes;
    int starts = 0, finishes = 0;
    ucs_status_t unpack_status = UCS_OK;
    bool destroy_in_finish = false;
};

enum Layout {
    CONTIGUOUS,
    FEW_PIECES,
    MANY_PIECES,
    GENERIC,
    LAYOUTS
};

/* The same bytes, described in any layout. */
struct Shaped {
    Shaped(int layout, const Bytes &bytes) : layout(layout)
    {
        if (layout == CONTIGUOUS || layout == GENERIC) {
            generic.bytes = bytes;
            return;
        }
        size_t longest = bytes.size() / (layout == FEW_PIECES ? 2 : 700) + 2;
        for (size_t offset = 0, i = 0; offset < bytes.size(); i++) {
            size_t size = std::min(i % 3 ? longest - i % 2 : 1, bytes.size() - offset);
            if (i % 4 == 0) {
                iov.push_back({nullptr, 0});
            }
            iov.push_back({pieces.emplace_back(slice(bytes, offset, size)).data(), size});
            offset += size;
        }
        iov.push_back({nullptr, 0});
    }

    Data data() const
    {
        return layout == CONTIGUOUS ? Data(generic.bytes)
               : layout == GENERIC  ? generic.data()
                                    : Data(iov.data(), iov.size(), ucp_dt_make_iov());
    }

    Bytes flat() const
    {
        Bytes bytes = generic.bytes;
        for (const Bytes &piece : pieces) {
            bytes.insert(bytes.end(), piece.begin(), piece.end());
        }
        return bytes;
    }

    int layout;
    Generic generic;
    std::deque<Bytes> pieces;
    std::vector<ucp_dt_iov_t> iov;
};

class DatatypeData : public Pair
{
protected:
    void for_each_pair_of_layouts(size_t smallest, const std::function<void(Data, Data)> &move)
    {
        for (size_t size : {smallest, size_t{24}, size_t{3001}, size_t{20011}, scaled(300007)}) {
            for (int pair = 0; pair < LAYOUTS * LAYOUTS; pair++) {
                Bytes bytes = pattern(size, pair);
                Shaped from(pair / LAYOUTS, bytes), to(pair % LAYOUTS, blank(size));
                try {
                    move(from.data(), to.data());
                    same(bytes, to.flat());
                    for (const Shaped *side : {&from, &to}) {
                        if (side->layout == GENERIC) {
                            side->generic.expect_one_use();
                        }
                    }
                } catch (const std::runtime_error &error) {
                    give_up(std::to_string(size) + " bytes from layout " +
                            std::to_string(from.layout) + " to " + std::to_string(to.layout) +
                            ": " + error.what());
                }
            }
        }
    }
};
RUN_OVER(DatatypeData,
         every_transport() + forced_rendezvous() + foreign(every_transport(), {BOTH}));

TEST_P(DatatypeData, TaggedMessagesGoFromAnyLayoutToAny)
{
    allow_rivals_of({RNDV_GET, RNDV_PUT, RNDV_BOTH}); /* which need contiguous buffers */
    for_each_pair_of_layouts(0, [&](Data from, Data to) {
        Op recv;
        recv.recv(*b, to);
        Op().send(ep, from).finish();
        recv.finish();
    });
    for_each_pair_of_layouts(0, [&](Data from, Data to) {
        Op send;
        send.send_sync(ep, from);
        probe(*b);
        Op().recv(*b, to).finish();
        send.finish();
    });
}

class Datatype : public DatatypeData
{
};
RUN_OVER(Datatype, every_transport() + foreign(every_transport(), {BOTH}));

TEST_P(Datatype, StreamsGoFromAnyLayoutToAny)
{
    ucp_ep_h back = a == b ? ep : b->connect(*a);
    for_each_pair_of_layouts(1, [&](Data from, Data to) {
        Op recv;
        recv.flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(back, to);
        Op().stream_send(ep, from).finish();
        recv.finish();
    });
}

TEST_P(Datatype, ActiveMessagesGoFromAnyLayoutToAny)
{
    static void *held;
    ucp_am_handler_param_t handler = {};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                         UCP_AM_HANDLER_PARAM_FIELD_CB;
    handler.flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA;
    handler.cb = [](void *, const void *, size_t, void *data, size_t, const ucp_am_recv_param_t *) {
        held = data;
        return UCS_INPROGRESS;
    };
    ok(ucp_worker_set_am_recv_handler(b->worker, &handler));
    for (uint32_t protocol : {UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV}) {
        for_each_pair_of_layouts(1, [&](Data from, Data to) {
            Bytes header = pattern(5, 1);
            Op send;
            held = nullptr;
            send.flags(protocol).am_send(ep, 0, header, from);
            until([] { return held != nullptr; });
            Op().am_recv(*b, held, to).finish();
            send.finish();
        });
    }
}

TEST_P(Datatype, PutAndGetTakeAListOfPieces)
{
    if (over_rdma()) {
        SKIP_ON_STOCK("promises only contiguous gets, and fails others over RDMA");
    }
    Window window(*b, ep, 300007);
    for (size_t size : {size_t{24}, size_t{3001}, scaled(300007)}) {
        for (int layout : {FEW_PIECES, MANY_PIECES}) {
            Shaped from(layout, pattern(size, layout)), to(layout, blank(size));
            Op().put(ep, from.data(), window.at(), window.key).finish();
            Op().flush(ep).finish();
            same(from.flat(), window.read(0, size));
            Op().get(ep, to.data(), window.at(), window.key).finish();
            same(from.flat(), to.flat());
        }
    }
}

TEST_P(Datatype, CountsAreInElementsAndLengthsInBytes)
{
    for (size_t count : {1, 100, 30001}) {
        Bytes sent = pattern(count * 24, 1), got = blank(count * 24);
        Op recv;
        recv.recv(*b, {got.data(), count * 3, ucp_dt_make_contig(8)});
        Op().send(ep, {sent.data(), count * 2, ucp_dt_make_contig(12)}).finish();
        EXPECT_EQ(sent.size(), recv.finish().info.length);
        same(sent, got);
    }
}

TEST_P(Datatype, ReceiveMayBeLongerOrShorterThanTheMessage)
{
    for (size_t size : {size_t{24}, size_t{20011}, scaled(MiB)}) {
        for (int layout : {FEW_PIECES, MANY_PIECES, GENERIC}) {
            Bytes sent = pattern(size, layout);
            Shaped longer(layout, blank(2 * size)), shorter(layout, blank(size - 1));
            std::deque<Op> sends(2);
            sends[0].send(ep, sent);
            sends[1].send(ep, sent);
            EXPECT_EQ(size, Op().recv(*b, longer.data()).finish().info.length);
            Op().recv(*b, shorter.data()).finish(UCS_ERR_MESSAGE_TRUNCATED);
            finish_all(sends);
            same(sent, slice(longer.flat(), 0, size));
            same(blank(size), slice(longer.flat(), size, size));
            EXPECT_EQ(shorter.generic.starts, shorter.generic.finishes);
        }
    }
}

TEST_P(Datatype, GenericStartsInsideTheCallAndMayBeDestroyedInFinish)
{
    for (size_t size : few_sizes()) {
        Generic from, to;
        from.bytes = pattern(size, 1);
        to.bytes = blank(size);
        from.destroy_in_finish = to.destroy_in_finish = true;
        Op send, recv;
        recv.recv(*b, to.data());
        EXPECT_EQ(1, to.starts);
        send.send(ep, from.data());
        EXPECT_EQ(1, from.starts);
        send.finish();
        recv.finish();
        from.expect_one_use();
        to.expect_one_use();
        same(from.bytes, to.bytes);
    }
}

TEST_P(Datatype, GenericFinishesWhenCancelled)
{
    SKIP_ON_STOCK("skips finish on cancellation");
    Generic to;
    Op recv;
    ucp_request_cancel(b->worker, recv.recv(*b, to.data()).request);
    recv.finish(UCS_ERR_CANCELED);
    to.expect_one_use();
}

TEST_P(Datatype, UnpackErrorFailsOnlyTheReceiveAndFinishesOnce)
{
    SKIP_ON_STOCK("skips or outlives finish after an unpack error");
    for (size_t size : {size_t{24}, size_t{20011}, large()}) {
        for (bool expected : {true, false}) {
            Bytes sent = pattern(size, 1);
            Generic to;
            to.bytes = blank(size);
            to.unpack_status = UCS_ERR_IO_ERROR;
            Op send, recv;
            if (expected) {
                recv.recv(*b, to.data());
            }
            send.send(ep, sent);
            if (!expected) {
                probe(*b);
                recv.recv(*b, to.data());
            }
            recv.finish(UCS_ERR_IO_ERROR);
            send.finish();
            transfer(ep, *b, size);
            to.expect_one_use();
        }
    }
}

TEST_F(Ucp, DatatypeQueryGivesThePackedSize)
{
    for (int layout = 0; layout < LAYOUTS; layout++) {
        Shaped shaped(layout, pattern(1001, 1));
        Data data = shaped.data();
        auto attr = masked<ucp_datatype_attr_t>(UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE |
                                                UCP_DATATYPE_ATTR_FIELD_BUFFER |
                                                UCP_DATATYPE_ATTR_FIELD_COUNT);
        attr.buffer = layout == GENERIC ? &shaped : data.buffer;
        attr.count = data.count;
        ok(ucp_dt_query(layout == CONTIGUOUS ? ucp_dt_make_contig(1) : data.type, &attr));
        EXPECT_EQ(1001U, attr.packed_size);
        EXPECT_EQ(shaped.generic.starts, shaped.generic.finishes);
    }
    auto attr = masked<ucp_datatype_attr_t>(UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE);
    ok(ucp_dt_query(ucp_dt_make_contig(12), &attr));
    EXPECT_EQ(12U, attr.packed_size) << "the count is 1 unless given";
}

/* Seeds for script.c: each conversation that a proper peer might have with the user. */
#include "script.h"

#include <ucp/model/protocols.h>
#include <ucp/wire/message.h>

#include <uct/tcp/tcp_wire.h>

/* More than the user has given out at the start. */
#define MAX_IDS 7

#define SAY(id, type, filler, ...) say(id, &(type){__VA_ARGS__}, sizeof(type), filler)

static struct {
    uint8_t bytes[2048];
    size_t length;
    uint8_t manner; /* the kind of step that carries a message */
} seed;

static void add_step(uint8_t kind, uint8_t argument, const void *bytes, size_t length,
                     size_t filler)
{
    step_t step = {kind, argument, length, filler};

    CHECK(seed.length + sizeof(step) + length <= sizeof(seed.bytes));
    memcpy(mempcpy(seed.bytes + seed.length, &step, sizeof(step)), bytes, length);
    seed.length += sizeof(step) + length;
}

static void say(uint8_t id, const void *head, size_t length, size_t filler)
{
    add_step(seed.manner, id, head, length, filler);
}

static void say_body(size_t length)
{
    for (; length > 0; length -= ucs_min(length, 8000UL)) {
        say(UCP_WIRE_BODY | 0x80, "", 0, ucs_min(length, 8000UL));
    }
}

static void post(op_kind_t kind, layout_t layout, size_t size, uint8_t argument)
{
    add_step(STEP_POST, kind, (uint8_t[]){layout, argument}, 2, size / 4);
}

static void end_seed(void)
{
    add_seed(seed.bytes, seed.length);
    seed.length = 1;
}

/* What follows the head of an RTS or an RTR, and the length that the head states for it. */
typedef struct {
    uint16_t stated_length;
    uint8_t length;
    uint8_t bytes[16];
} rkeys_t;

/* The peer's resources are shm and cma, or two of tcp. The second needs a key of no bytes. */
static const rkeys_t proper_rkeys = {2, 8, {1, 0}};

static ucp_wire_buffer_t peer_buffer(ucp_proto_t proto, const rkeys_t *rkeys)
{
    return (ucp_wire_buffer_t){
        .address = PEER_MEMORY, .rkeys_length = rkeys->stated_length, .protocol = proto};
}

static void say_with_rkeys(uint8_t id, const void *head, size_t length, const rkeys_t *rkeys)
{
    uint8_t message[sizeof(ucp_wire_head_t) + sizeof(rkeys->bytes)];

    memcpy(mempcpy(message, head, length), rkeys->bytes, rkeys->length);
    say(id, message, length + rkeys->length, 0);
}

/* For an active message, the tag is its id. With an eager protocol, data follows and no rkeys. */
static void say_rts(uint8_t id, uint64_t tag, ucp_proto_t proto, size_t length,
                    const rkeys_t *rkeys)
{
    const ucp_wire_message_t head = {.tag = tag, .rts = {7, length, peer_buffer(proto, rkeys)}};

    if (proto < UCP_PROTO_COUNT && ucp_proto_kind(proto) == UCP_KIND_EAGER) {
        say(id, &head, sizeof(head), length);
    } else {
        say_with_rkeys(id, &head, sizeof(head), rkeys);
    }
}

/* Answers the user's first send. */
static void say_rtr(ucp_proto_t proto, bool takes_parts, const rkeys_t *rkeys)
{
    ucp_wire_rtr_t rtr = {ID(0), 7, peer_buffer(proto, rkeys)};

    rtr.buffer.takes_parts = takes_parts;
    say_with_rkeys(UCP_WIRE_RTR, &rtr, sizeof(rtr), rkeys);
}

static void generate_eager(void)
{
    for (uint64_t tag = 0; tag < 3; tag++) {
        SAY(UCP_WIRE_TAG, uint64_t, 100, tag);
        say(UCP_WIRE_TAG_LONG, (uint64_t[]){tag, 9000}, UCP_WIRE_LONG_SIZE, 100);
        post(OP_TAG_RECV, tag, 9000, 2);
        say_body(8900);
        post(OP_TAG_PROBE, tag, 100, 2);
    }
    end_seed();
    say(UCP_WIRE_TAG_LONG, (uint64_t[]){2, 2000}, UCP_WIRE_LONG_SIZE, 100);
    say_body(2000); /* too much */
    end_seed();
    for (uint64_t tag = 2; tag < 14; tag++) {
        SAY(UCP_WIRE_TAG, uint64_t, 8, tag);
    }
    post(OP_TAG_RECV, LAYOUT_CONTIGUOUS, 8, 1);
    post(OP_TAG_PROBE, LAYOUT_CONTIGUOUS, 8, 2);
    end_seed();
    for (unsigned id = 0; id <= AM_COUNT; id++) {
        ucp_wire_message_t message = {.am = {id, id % 2, 8}, .length = 9000};
        say(UCP_WIRE_AM, &message, UCP_WIRE_SINGLE_SIZE, 100);
        say(UCP_WIRE_AM_LONG, &message, UCP_WIRE_LONG_SIZE, 108);
        say_body(8900);
    }
    SAY(UCP_WIRE_STREAM, uint64_t, 100, 200);
    say_body(100);
    post(OP_STREAM_RECV, LAYOUT_IOV, 1000, 0);
    post(OP_CLOSE, LAYOUT_CONTIGUOUS, 0, 0);
    SAY(UCP_WIRE_BYE, uint64_t, 0, 0);
    end_seed();
}

static void generate_rendezvous(ucp_proto_t proto, bool by_parts)
{
    const size_t length = !ucp_proto_is_rndv(proto)      ? 100
                          : proto == UCP_PROTO_RNDV_BOTH ? HUGE_SIZE
                                                         : 9000;

    for (unsigned id = 0; id < MAX_IDS; id++) {
        if (proto == UCP_PROTO_RNDV_BOTH && id > 3) {
            add_step(STEP_HELP, 0, "", 0, 0);
        }
        say_rts(UCP_WIRE_TAG_RTS, 0, proto, length, &proper_rkeys);
        say_rts(UCP_WIRE_TAG_RTS, 2, proto, length, &proper_rkeys);
        say_rts(UCP_WIRE_AM_RTS, id % AM_COUNT, proto, length, &proper_rkeys);
        SAY(UCP_WIRE_CANCEL, uint64_t, 0, 7);
        if (by_parts) {
            SAY(UCP_WIRE_PART, ucp_wire_part_t, 4000, {ID(id), 4000}, 5000, 8);
            SAY(UCP_WIRE_PART, ucp_wire_part_t, 100, {ID(id), 5000}, 0, 9);
            say_body(4900);
        } else if (proto == UCP_PROTO_RNDV_MESSAGE) {
            SAY(UCP_WIRE_DATA, ucp_wire_data_t, 100, ID(id), length);
            say_body(length - 100);
        } else {
            SAY(UCP_WIRE_DONE, ucp_wire_done_t, 0, ID(id), UCS_OK);
        }
        end_seed();
    }
    for (unsigned is_buffered = 0; is_buffered < 2; is_buffered++) {
        say_rts(is_buffered ? UCP_WIRE_TAG_BUFFERED_RTS : UCP_WIRE_TAG_RTS, 2, proto, length,
                &proper_rkeys);
        post(OP_TAG_RECV, LAYOUT_CONTIGUOUS, HUGE_SIZE, 2);
        end_seed();
    }
    say_rtr(proto, by_parts, &proper_rkeys);
    SAY(UCP_WIRE_DONE, ucp_wire_done_t, 0, ID(by_parts ? 5 : 0), UCS_OK);
    end_seed();
}

/* Each goes to a posted receive, to a later one, to a handler, and to the user's own send. */
static void generate_malformed_rendezvous(ucp_proto_t proto, const rkeys_t *rkeys)
{
    say_rts(UCP_WIRE_TAG_RTS, 0, proto, 9000, rkeys);
    say_rts(UCP_WIRE_TAG_RTS, 2, proto, 9000, rkeys);
    post(OP_TAG_RECV, LAYOUT_CONTIGUOUS, 9000, 2);
    end_seed();
    say_rts(UCP_WIRE_AM_RTS, AM_TAKEN, proto, 9000, rkeys);
    end_seed();
    say_rtr(proto, false, rkeys);
    end_seed();
}

static void generate_malformed_rkeys(ucp_proto_t proto)
{
    static const rkeys_t lists[] = {
        {0, 0, {0}},                     /* no rail */
        {1, 8, {1}},                     /* half of an entry */
        {2, 2, {1, 0}},                  /* no padding */
        {2, 8, {UINT8_MAX, 0}},          /* a resource that the peer does not have */
        {2, 8, {1, UINT8_MAX}},          /* a key that ends beyond the list */
        {6, 8, {1, 4}},                  /* a key of the wrong size */
        {16, 16, {1, 0, 1, 0, 1, 0, 0}}, /* the same rails again and again */
        {UINT16_MAX, 8, {1, 0}}};        /* a list that ends beyond the message */

    for (size_t i = 0; i < ucs_array_size(lists); i++) {
        generate_malformed_rendezvous(proto, &lists[i]);
    }
}

static void generate_one_sided(void)
{
    for (unsigned id = 0; id < 2; id++) {
        const uint64_t address = (id == 0 ? OPEN_REGION : READABLE_REGION) + REGION_SIZE - 9000;
        const ucp_wire_access_t all = {ID(id), address, 9000, 7}, word = {ID(id), address, 8, 7};

        say(UCP_WIRE_GET, &all, sizeof(all), 0);
        say(UCP_WIRE_PUT, &word, sizeof(word), 8);
        say(UCP_WIRE_PUT, &all, sizeof(all), 100);
        say_body(8900);
        end_seed();
        SAY(UCP_WIRE_ATOMIC, ucp_wire_atomic_t, 0, word, UCT_ATOMIC_OP_CSWAP, 1, 0);
        SAY(UCP_WIRE_SIGNAL, ucp_wire_signal_t, 8, word, ID(id), address | 3, 1);
        SAY(UCP_WIRE_FLUSH, uint64_t, 0, 7);
        SAY(UCP_WIRE_SIGNAL, ucp_wire_signal_t, 100, all, ID(0), OPEN_REGION, 1);
        post(OP_UNMAP, LAYOUT_CONTIGUOUS, 0, 0);
        say_body(8900);
        end_seed();
    }
    SAY(UCP_WIRE_DATA, ucp_wire_data_t, 8, ID(2), 8);
    SAY(UCP_WIRE_DATA, ucp_wire_data_t, SMALL_SIZE, ID(3), SMALL_SIZE);
    SAY(UCP_WIRE_REFUSED, int64_t, 0, UCS_ERR_REJECTED);
    end_seed();
    for (unsigned id = 4; id < MAX_IDS; id++) {
        post(id % 2 ? OP_GET : OP_PUT, LAYOUT_CONTIGUOUS, HUGE_SIZE, 0);
        SAY(UCP_WIRE_DATA, ucp_wire_data_t, 100, ID(id), HUGE_SIZE / 2);
        end_seed();
    }
}

static void generate_flow(void)
{
    SAY(UCP_WIRE_WINDOW, uint64_t, 0, 0);
    for (unsigned i = 0; i < 12; i++) {
        post(OP_TAG_SEND, LAYOUT_CONTIGUOUS, 15000, i);
    }
    post(OP_FLUSH, LAYOUT_CONTIGUOUS, 0, 0);
    post(OP_CANCEL, LAYOUT_CONTIGUOUS, 0, 20);
    post(OP_STREAM_SEND, LAYOUT_CONTIGUOUS, HUGE_SIZE, 0);
    SAY(UCP_WIRE_WINDOW, uint64_t, 0, UINT64_MAX);
    end_seed();

    for (unsigned i = 0; i < 20; i++) {
        SAY(UCP_WIRE_TAG, uint64_t, 8000, 2);
        if (i >= 10) {
            post(OP_TAG_RECV, LAYOUT_CONTIGUOUS, 8000, 2);
        }
    }
    end_seed();
}

/* With the key that is in use and with the next, before the old connection is cut and after. */
static void generate_connections(void)
{
    const uint8_t other = seed.manner & STEP_OTHER;

    for (unsigned variant = 0; variant < 8; variant++) {
        const uint64_t key = variant & 1 ? UCP_WIRE_KEY_STEP : 0;

        if (variant & 2) {
            add_step(STEP_POKE | other, 0, "", 0, 0);
        }
        uint64_t bits[6] = {0};
        bits[variant & 4 ? 3 : 2] = key; /* its place in tcp's hello, and in shm's */
        add_step(STEP_DIAL | other, 0, bits, sizeof(bits), 0);
        add_step(STEP_HELLO | other, 0, &(ucp_wire_hello_t){.key = key}, sizeof(ucp_wire_hello_t),
                 0);
        say_rts(UCP_WIRE_TAG_RTS, 0, UCP_PROTO_RNDV_GET, 9000, &proper_rkeys);
        SAY(UCP_WIRE_DONE, ucp_wire_done_t, 0, ID(0), UCS_OK);
        end_seed();
    }
}

static void generate_below_ucp(void)
{
    const ucp_wire_replay_t bare = {.received = 1, .id = UCP_WIRE_REPLAY};

    add_step(STEP_MESSAGE, UCP_WIRE_REPLAY, &bare, sizeof(bare), 0);
    add_step(STEP_POKE, 0, "\1\0\0", 4, 0);
    add_step(STEP_REPLAY | STEP_OTHER, UCP_WIRE_HELLO, "", 0, 8);
    end_seed();
    for (unsigned type = UCT_TCP_FRAME_BODY - 1; type <= UCT_TCP_FRAME_ASK_ACK; type++) {
        uct_tcp_frame_t frame = uct_tcp_frame(type, 0);
        add_step(STEP_RAW, 0, &frame, 4, 0);
        add_step(STEP_RAW, 0, "", 0, 4);
        end_seed();
    }
    for (op_kind_t kind = 0; kind < OP_COUNT; kind++) {
        post(kind, kind % LAYOUT_COUNT, LARGE_SIZE, 5);
    }
    end_seed();
    post(OP_PUT, LAYOUT_CONTIGUOUS, LARGE_SIZE, 0);
    post(OP_FENCE, LAYOUT_CONTIGUOUS, 0, 0);
    post(OP_GET, LAYOUT_CONTIGUOUS, HUGE_SIZE, 0);
    post(OP_CANCEL, LAYOUT_CONTIGUOUS, 0, 4);
    for (unsigned id = 4; id < MAX_IDS; id++) {
        SAY(UCP_WIRE_DONE, ucp_wire_done_t, 0, ID(id), UCS_OK);
    }
    end_seed();
}

void script_generate(void)
{
    static const struct {
        uint8_t variant, manner;
        ucp_proto_t proto; /* that the variant forces, if it forces one */
    } styles[] = {{0, STEP_MESSAGE, UCP_PROTO_RNDV_MESSAGE},
                  {2 | VARIANT_NO_BUDGET, STEP_MESSAGE, UCP_PROTO_RNDV_PUT},
                  {3, STEP_MESSAGE | STEP_OTHER, UCP_PROTO_RNDV_BOTH},
                  {1 | VARIANT_NO_BUDGET | VARIANT_FAILOVER, STEP_REPLAY, UCP_PROTO_RNDV_GET}};

    for (size_t i = 0; i < ucs_array_size(styles); i++) {
        seed.bytes[0] = styles[i].variant;
        seed.manner = styles[i].manner;
        seed.length = 1;
        generate_eager();
        generate_rendezvous(UCP_PROTO_COPY, false);
        generate_rendezvous(UCP_PROTO_RNDV_MESSAGE, true);
        for (ucp_proto_t proto = 0; proto < UCP_PROTO_COUNT; proto++) {
            if (ucp_proto_is_rndv(proto)) {
                generate_rendezvous(proto, false);
            }
        }
        generate_malformed_rkeys(styles[i].proto);
        generate_malformed_rendezvous(i % 2 ? UCP_PROTO_COUNT : UCP_PROTO_RMA_ZCOPY, &proper_rkeys);
        generate_one_sided();
        generate_flow();
        generate_connections();
        generate_below_ucp();
    }
}

/*
 * The targets for tcp frames and shm records. A real worker connects to the user's, and so gets
 * past the tokens. It then stands still, while input writes into its sockets or its ring.
 */
#include "script.h"

#include <ucp/channel/channel.h>

#include <uct/shm/shm.h>
#include <uct/tcp/tcp.h>

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <unistd.h>

typedef struct {
    const char *transports;
    void (*write)(const step_t *step, uint8_t id, input_t bytes);
    void (*poke)(const step_t *step, input_t bytes);
    void (*dial)(const step_t *step, input_t bits);
    void (*drain)(void);
} wire_t;

static struct {
    uct_ep_h lanes[2];      /* the peer's */
    uint32_t replay_number; /* of the next replay message */
    int dialled[2];         /* the sockets that stand in for them on tcp, or -1 */
} peer;

static step_kind_t kind_of(const step_t *step)
{
    return (step->kind & STEP_KIND) % STEP_COUNT;
}

static unsigned lane_of(const step_t *step)
{
    return (step->kind & STEP_OTHER) && peer.lanes[1] != NULL;
}

static void hang_up(unsigned lane)
{
    ucs_fork_close(peer.dialled[lane]);
    peer.dialled[lane] = -1;
}

static void tcp_drain(void)
{
    static char sink[65536];

    for (size_t i = 0; i < 2; i++) {
        while (recv(((uct_tcp_ep_t *)peer.lanes[i])->rx->fd, sink, sizeof(sink), 0) > 0) {
        }
    }
}

static int tcp_socket(const step_t *step)
{
    const unsigned lane = lane_of(step);
    return peer.dialled[lane] >= 0 ? peer.dialled[lane]
                                   : ((uct_tcp_ep_t *)peer.lanes[lane])->tx->fd;
}

/* What the kernel has no room for is lost, which is only more bad input. */
static void tcp_write(const step_t *step, uint8_t id, input_t bytes)
{
    static const uint64_t zeros;
    const bool is_raw = kind_of(step) == STEP_RAW;
    const bool is_body = id == UCP_WIRE_BODY && (step->argument & 0x80);
    uct_tcp_frame_t frame = uct_tcp_frame(is_body ? UCT_TCP_FRAME_BODY : id, bytes.length);
    struct iovec iov[] = {{&frame, is_raw ? 0 : sizeof(frame)},
                          {(void *)bytes.bytes, bytes.length},
                          {(void *)&zeros, is_raw || is_body ? 0 : -bytes.length % UCT_TCP_ALIGN}};

    sendmsg(tcp_socket(step), &(struct msghdr){.msg_iov = iov, .msg_iovlen = 3}, MSG_NOSIGNAL);
}

static void tcp_poke(const step_t *step, input_t bytes)
{
    shutdown(tcp_socket(step), SHUT_RDWR);
}

/* The argument says how much of the hello is left out. */
static void tcp_dial(const step_t *step, input_t bits)
{
    const uct_tcp_ep_t *ep = (uct_tcp_ep_t *)peer.lanes[lane_of(step)];
    uct_tcp_hello_t hello = {.magic = UCT_TCP_MAGIC,
                             .version = UCT_TCP_VERSION,
                             .to_id = uct_base_ep_peer_id(&ep->super),
                             .from_id = uct_base_iface(ep->super.super.iface)->id,
                             .key = uct_base_ep_key(&ep->super)};

    hang_up(lane_of(step));
    int fd = peer.dialled[lane_of(step)] = ucs_socket_open(AF_INET, SOCK_STREAM);
    CHECK(connect(fd, &ep->peer.any, sizeof(ep->peer)) == 0 || errno == EINPROGRESS);
    CHECK(TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1)) == 1);
    ucs_socket_set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    flip(&hello, sizeof(hello), bits);
    send(fd, &hello, sizeof(hello) - step->argument % sizeof(hello), MSG_NOSIGNAL);
}

static void shm_drain(void)
{
    uct_ring_t *ring = &((uct_shm_ep_t *)peer.lanes[0])->rx->ring;
    uct_ring_record_t record;

    while (uct_ring_peek(ring, &record)) {
        CHECK(record.length <= UCT_RING_MAX_PAYLOAD);
        if (record.id == UCT_RING_JUMP) {
            uct_ring_follow_jump(ring, &record);
        } else {
            uct_ring_release(ring, &record);
        }
    }
}

/* It heeds no tail, and so may overwrite what has not been read. */
static void shm_write(const step_t *step, uint8_t id, input_t bytes)
{
    uct_ring_t *ring = &((uct_ring_ep_t *)peer.lanes[0])->tx;
    const bool is_raw = kind_of(step) == STEP_RAW;
    uint32_t header = is_raw ? take_number(&bytes, sizeof(header)) : 0;

    bytes = take(&bytes, UCT_RING_MAX_PAYLOAD);
    memcpy(uct_ring_payload(ring), bytes.bytes, bytes.length);
    uct_ring_publish(ring, is_raw ? header & 0xff : id, is_raw ? header >> 8 : bytes.length);
}

static void shm_poke(const step_t *step, input_t bytes)
{
    const uct_shm_ep_t *ep = (uct_shm_ep_t *)peer.lanes[0];
    uint32_t *head = (uint32_t *)(step->kind & STEP_OTHER ? ep->rx->control : ep->control);

    head[step->argument % (sizeof(uct_shm_control_t) / sizeof(*head))] = take_number(&bytes, 4);
}

/* Offers a second slot, with a spoilt copy of the hello. The argument may spoil the offer too. */
static void shm_dial(const step_t *step, input_t bits)
{
    const uct_shm_ep_t *ep = (uct_shm_ep_t *)peer.lanes[0];
    uct_shm_inbox_t *inbox = ep->tx->inbox;
    uct_shm_hello_t hello = ep->control->hello;
    const int slot = uct_shm_inbox_take_slot(inbox);

    CHECK(slot >= 0);
    flip(&hello, offsetof(uct_shm_hello_t, from.process), bits); /* it names no other process */
    hello.from.process = ((uct_shm_iface_t *)ep->super.super.super.iface)->member.address.process;
    CHECK(pwrite(ep->address.inbox.fd, &hello, sizeof(hello),
                 uct_shm_slot_offset(inbox->max_ring_size, slot)) == sizeof(hello));
    uct_shm_inbox_offer(inbox, slot);
    inbox->slots[slot].next ^= step->argument / 16;
}

/* The word's low half counts the chunks that are taken. */
static void shm_help(void)
{
    ((uct_shm_ep_t *)peer.lanes[0])->rx->control->shared.word |= UINT16_MAX;
    during_read = NULL;
}

static bool is_connected(ucp_ep_h ep, ucp_lanes_t lanes)
{
    ucp_for_each_lane (lane, lanes) {
        if (ep->lanes[lane] == NULL) {
            return false;
        }
    }
    return true;
}

static void await_hello(ucp_lanes_t lanes)
{
    const ucs_list_link_t *eps = &scene.user.worker->eps;

    while (ucs_list_is_empty(eps) || !is_connected(ucs_list_head(eps, ucp_ep_t, link), lanes)) {
        scene_settle();
        sched_yield();
    }
}

/* The user takes over the end that the peer has opened, and then opens its own direction. */
static void connect_sides(void)
{
    size_t length;
    void *key;

    CHECK(side_connect(&scene.peer, scene.user.address) == UCS_OK);
    ucp_ep_h ep = scene.peer.ep;
    await_hello(UCS_BIT(UCP_LANE_ORDERED));
    ucp_lanes_t side = ep->config->key.message_lanes & ~UCS_BIT(UCP_LANE_ORDERED);
    while (ucp_lanes_connect(ep, &side, true) != UCS_OK) {
        scene_settle();
    }
    await_hello(side);
    peer.lanes[0] = ep->lanes[UCP_LANE_ORDERED];
    peer.lanes[1] = side != 0 ? ep->lanes[ucp_lanes_first(side)] : NULL;
    peer.replay_number = 0;
    peer.dialled[0] = peer.dialled[1] = -1;

    CHECK(side_connect(&scene.user, scene.peer.address) == UCS_OK);
    CHECK(ucp_rkey_pack(scene.peer.context, scene.peer_region, &key, &length) == UCS_OK);
    CHECK(ucp_ep_rkey_unpack(scene.user.ep, key, &scene.rkey) == UCS_OK);
    ucp_rkey_buffer_release(key);
    user_post(OP_TAG_SEND, LAYOUT_CONTIGUOUS, 8, 0);
    while (side == 0 && ((uct_shm_ep_t *)peer.lanes[0])->rx == NULL) {
        scene_settle();
        sched_yield();
    }
}

static void start_work(void)
{
    user_post(OP_TAG_RECV, LAYOUT_CONTIGUOUS, HUGE_SIZE, 0);
    user_post(OP_TAG_RECV, LAYOUT_IOV, LARGE_SIZE, 1);
    user_post(OP_TAG_RECV, LAYOUT_GENERIC, LARGE_SIZE, 1);
    user_post(OP_STREAM_RECV, LAYOUT_CONTIGUOUS, SMALL_SIZE, 1);
    user_post(OP_TAG_SEND, LAYOUT_CONTIGUOUS, HUGE_SIZE, 0);
    user_post(OP_TAG_SEND_SYNC, LAYOUT_CONTIGUOUS, SMALL_SIZE, 1);
    user_post(OP_FETCH_ADD, LAYOUT_CONTIGUOUS, 8, 0);
    user_post(OP_GET, LAYOUT_GENERIC, SMALL_SIZE, 0);
    user_post(OP_FLUSH, LAYOUT_CONTIGUOUS, 0, 0);
}

static void say_hello(const wire_t *wire, const step_t *step, input_t bits)
{
    const side_t *side = &scene.peer;
    const ucp_lane_t lane = ucp_lane_of(side->ep, peer.lanes[lane_of(step)]);
    ucp_wire_hello_t hello = ucp_channel_hello(side->ep, lane);
    uint8_t message[1024];

    CHECK(sizeof(hello) + side->address_length <= sizeof(message));
    flip(&hello, sizeof(hello), bits);
    memcpy(mempcpy(message, &hello, sizeof(hello)), side->address, side->address_length);
    wire->write(step, UCP_WIRE_HELLO, (input_t){message, sizeof(hello) + side->address_length});
}

static void say(const wire_t *wire, const step_t *step, input_t bytes)
{
    static uint8_t message[sizeof(ucp_wire_replay_t) + UINT8_MAX + UINT16_MAX];
    uint8_t *end = message, id = step->argument % UCT_AM_ID_MAX;

    if (kind_of(step) == STEP_REPLAY) {
        end = mempcpy(end, &(ucp_wire_replay_t){peer.replay_number++, 0, id},
                      sizeof(ucp_wire_replay_t));
        id = UCP_WIRE_REPLAY;
    }
    end = memset(mempcpy(end, bytes.bytes, bytes.length), 0, step->filler);
    wire->write(step, id, (input_t){message, end + step->filler - message});
}

static void post(const step_t *step, input_t bytes)
{
    const layout_t layout = take_number(&bytes, 1) % LAYOUT_COUNT;
    user_post(step->argument % OP_COUNT, layout, 4UL * step->filler, take_number(&bytes, 1));
}

static void run_step(const wire_t *wire, const step_t *step, input_t bytes)
{
    switch (kind_of(step)) {
    case STEP_POST:
        post(step, bytes);
        break;
    case STEP_POKE:
        wire->poke(step, bytes);
        break;
    case STEP_DIAL:
        wire->dial(step, bytes);
        break;
    case STEP_HELLO:
        say_hello(wire, step, bytes);
        break;
    case STEP_HELP:
        during_read = shm_help;
        break;
    default:
        say(wire, step, bytes);
    }
}

static void run_user(const wire_t *wire, bool is_heard)
{
    do {
        if (is_heard) {
            wire->drain();
        }
    } while (side_progress(&scene.user) > 0);
}

static void script_run(const wire_t *wire, input_t input)
{
    scene_begin(wire->transports, take_number(&input, 1) % VARIANT_COUNT);
    connect_sides();
    start_work();
    run_user(wire, true);
    for (unsigned i = 0; i < MAX_STEPS && input.length >= sizeof(step_t); i++) {
        const step_t *step = (const step_t *)take(&input, sizeof(*step)).bytes;
        run_step(wire, step, take(&input, step->length));
        if (!(step->kind & STEP_HURRY)) {
            run_user(wire, !(step->kind & STEP_DEAF));
        }
    }
    run_user(wire, true);
    during_read = NULL;
    hang_up(0);
    hang_up(1);
    scene_end();
}

static void tcp_run(input_t input)
{
    script_run(&(wire_t){"tcp", tcp_write, tcp_poke, tcp_dial, tcp_drain}, input);
}

static void shm_run(input_t input)
{
    script_run(&(wire_t){"sm", shm_write, shm_poke, shm_dial, shm_drain}, input);
}

const target_t tcp_target = {"tcp", tcp_run, script_generate, script_mutate, script_cross};
const target_t shm_target = {"shm", shm_run, script_generate, script_mutate, script_cross};

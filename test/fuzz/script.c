/*
 * The targets for tcp frames and shm records. A real worker connects to the user's, and so gets
 * past the tokens. It then stands still, while input writes into its sockets or its ring.
 */
#include "script.h"

#include <ucp/core/ep.h>
#include <ucp/core/lane.h>

#include <uct/shm/shm.h>
#include <uct/tcp/tcp.h>

#include <sched.h>

typedef struct {
    const char *transports;
    void (*write)(const step_t *step, uint8_t id, input_t bytes);
    void (*poke)(const step_t *step, input_t bytes);
    void (*drain)(void);
} wire_t;

static struct {
    uct_ep_h lanes[2]; /* the peer's */
    uint32_t records;
} peer;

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
    return ((uct_tcp_ep_t *)peer.lanes[!!(step->kind & STEP_OTHER)])->tx->fd;
}

/* What the kernel has no room for is lost, which is only more bad input. */
static void tcp_write(const step_t *step, uint8_t id, input_t bytes)
{
    static const uint64_t zeros;
    const bool is_raw = (step->kind & STEP_KIND) % STEP_COUNT == STEP_RAW;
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

static void shm_drain(void)
{
    uct_ring_t *ring = &((uct_shm_ep_t *)peer.lanes[0])->rx->ring;
    uct_ring_record_t record;

    while (uct_ring_peek(ring, &record)) {
        CHECK(record.length <= UCT_RING_MAX_PAYLOAD);
        uct_ring_release(ring, &record);
    }
}

/* It heeds no tail, and so may overwrite what has not been read. */
static void shm_write(const step_t *step, uint8_t id, input_t bytes)
{
    uct_ring_t *ring = &((uct_ring_ep_t *)peer.lanes[0])->tx;
    const bool is_raw = (step->kind & STEP_KIND) % STEP_COUNT == STEP_RAW;
    uint32_t header = is_raw ? take_number(&bytes, sizeof(header)) : 0;

    bytes = take(&bytes, UCT_RING_MAX_PAYLOAD);
    memcpy(uct_ring_payload(ring), bytes.bytes, bytes.length);
    uct_ring_publish(ring, is_raw ? header & 0xff : id, is_raw ? header >> 8 : bytes.length);
}

static void shm_poke(const step_t *step, input_t bytes)
{
    const uct_shm_ep_t *ep = (uct_shm_ep_t *)peer.lanes[0];
    uint32_t *head = (uint32_t *)(step->kind & STEP_OTHER ? ep->rx->channel : ep->channel);

    head[step->argument % (sizeof(uct_shm_channel_t) / sizeof(*head))] = take_number(&bytes, 4);
}

static bool is_connected(ucp_ep_h ep, ucp_lanes_t paths)
{
    ucp_for_each_lane (lane, paths) {
        if (ep->lanes[lane] == NULL) {
            return false;
        }
    }
    return true;
}

static void await_hello(ucp_lanes_t paths)
{
    const ucs_list_link_t *eps = &scene.user.worker->eps;

    while (ucs_list_is_empty(eps) || !is_connected(ucs_list_head(eps, ucp_ep_t, link), paths)) {
        scene_settle();
        sched_yield();
    }
}

/* The user takes over the end that the peer has opened, and then opens the way back. */
static void connect_sides(void)
{
    size_t length;
    void *key;

    CHECK(side_connect(&scene.peer, scene.user.address) == UCS_OK);
    ucp_ep_h ep = scene.peer.ep;
    await_hello(UCS_BIT(UCP_LANE_ORDERED));
    ucp_lanes_t side = ep->route->key.paths & ~UCS_BIT(UCP_LANE_ORDERED);
    while (ucp_lanes_connect(ep, &side, true) != UCS_OK) {
        scene_settle();
    }
    await_hello(side);
    peer.lanes[0] = ep->lanes[UCP_LANE_ORDERED];
    peer.lanes[1] = side != 0 ? ep->lanes[ucp_lanes_first(side)] : NULL;
    peer.records = 0;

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

static void run_step(const wire_t *wire, const step_t *step, input_t bytes)
{
    static uint8_t message[sizeof(ucp_wire_record_t) + UINT8_MAX + UINT16_MAX];
    const step_kind_t kind = (step->kind & STEP_KIND) % STEP_COUNT;
    uint8_t *end = message, id = step->argument % UCT_AM_ID_MAX;

    if (kind == STEP_POST) {
        layout_t layout = take_number(&bytes, 1) % LAYOUT_COUNT;
        user_post(step->argument % OP_COUNT, layout, 4UL * step->filler, take_number(&bytes, 1));
        return;
    }
    if (kind == STEP_POKE) {
        wire->poke(step, bytes);
        return;
    }
    if (kind == STEP_RECORD) {
        end = mempcpy(end, &(ucp_wire_record_t){peer.records++, 0, id}, sizeof(ucp_wire_record_t));
        id = UCP_WIRE_RECORD;
    }
    end = memset(mempcpy(end, bytes.bytes, bytes.length), 0, step->filler);
    wire->write(step, id, (input_t){message, end + step->filler - message});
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
    scene_end();
}

static void tcp_run(input_t input)
{
    script_run(&(wire_t){"tcp", tcp_write, tcp_poke, tcp_drain}, input);
}

static void shm_run(input_t input)
{
    script_run(&(wire_t){"sm", shm_write, shm_poke, shm_drain}, input);
}

const target_t tcp_target = {"tcp", tcp_run, script_generate, script_mutate, script_cross};
const target_t shm_target = {"shm", shm_run, script_generate, script_mutate, script_cross};

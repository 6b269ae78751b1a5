/*
 * The target for the RC handshake, on the model. Input is a row of steps, each of a byte of flags,
 * a length, and the bits to flip in the datagram that a proper peer would send. That goes straight
 * to the handshake QP's reader. The peer does not exist, so the model loses the answers.
 */
#include "fuzz.h"

#include <uct/ib/rc/iface.h>

#include <sched.h>

#define MAX_STEPS 16
#define KEYS      2
#define PEER_ID   0x1234

enum {
    STEP_KIND = 7, /* these bits; beyond the kinds of datagram, the step is the user's */
    STEP_CONNECT = UCT_RC_OTHER_SEGMENT_SIZE + 1,
    STEP_DESTROY,
    STEP_OTHER_KEY = UCS_BIT(3),
    STEP_IS_ANSWER = UCS_BIT(4), /* names the end that has the key */
    STEP_HURRY = UCS_BIT(5),     /* no progress follows */
    STEP_CUT = UCS_BIT(6)
};

typedef void (*reader_t)(void *arg, const void *bytes, size_t length);

extern struct uct_component uct_ib_component;

static struct {
    uct_md_h md;
    uct_worker_h worker;
    uct_iface_config_t *config;
    reader_t read;
    uct_rc_iface_t *iface;
    uct_ep_h eps[KEYS];
    uct_completion_t flushes[MAX_STEPS];
    unsigned flush_count, flushes_done;
} rc;

bool __real_uct_rc_handshake_qp_receive(uct_rc_handshake_qp_t *hqp, reader_t read, void *arg);

bool __wrap_uct_rc_handshake_qp_receive(uct_rc_handshake_qp_t *hqp, reader_t read, void *arg)
{
    __atomic_store_n(&rc.read, read, __ATOMIC_RELEASE);
    return __real_uct_rc_handshake_qp_receive(hqp, read, arg);
}

static ucs_status_t on_failure(void *arg, uct_ep_h ep, ucs_status_t status)
{
    CHECK(status < UCS_OK);
    return UCS_OK;
}

static void on_flushed(uct_completion_t *completion)
{
    rc.flushes_done++;
}

static uct_rc_iface_t *iface_new(void)
{
    const uct_iface_params_t params = {.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE |
                                                     UCT_IFACE_PARAM_FIELD_DEVICE |
                                                     UCT_IFACE_PARAM_FIELD_ERR_HANDLER,
                                       .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
                                       .mode.device = {"rc_mlx5", "mlx5_0:1"},
                                       .err_handler = on_failure};
    uct_iface_h iface;

    CHECK(uct_iface_open(rc.md, rc.worker, &params, rc.config, &iface) == UCS_OK);
    return (uct_rc_iface_t *)iface;
}

static uct_rc_address_t own_address(const uct_rc_iface_t *iface)
{
    uct_ib_device_address_t devices[UCT_IB_ROCE_ADDRESSES];

    uct_iface_get_device_address((uct_iface_h)iface, (uct_device_addr_t *)devices);
    return (uct_rc_address_t){devices[0], uct_rc_iface_address(iface)};
}

/* A first interface stays open, and shows the reader by writing to itself. */
static void set_up_process(void)
{
    static uct_rc_iface_t *keeper;
    uct_md_config_t *config;

    CHECK(getenv("MLX5_MODEL_DIR") != NULL); /* never on a real fabric */
    CHECK(uct_md_config_read(&uct_ib_component, NULL, NULL, &config) == UCS_OK);
    CHECK(uct_md_open(&uct_ib_component, "mlx5_0", config, &rc.md) == UCS_OK);
    uct_config_release(config);
    CHECK(uct_worker_create(NULL, UCS_THREAD_MODE_SINGLE, &rc.worker) == UCS_OK);
    CHECK(uct_md_iface_config_read(rc.md, "rc_mlx5", NULL, NULL, &rc.config) == UCS_OK);
    CHECK(uct_config_modify(rc.config, "RX_QUEUE_LEN", "16") == UCS_OK);
    CHECK(uct_config_modify(rc.config, "TX_QUEUE_LEN", "16") == UCS_OK);
    CHECK(uct_config_modify(rc.config, "TX_CQ_LEN", "64") == UCS_OK);

    keeper = iface_new();
    uct_rc_address_t address = own_address(keeper);
    CHECK(uct_rc_handshake_qp_send(&keeper->conns.handshake_qp, &address,
                                   &(uct_rc_datagram_t){0}) == 0);
    while (__atomic_load_n(&rc.read, __ATOMIC_ACQUIRE) == NULL) {
        sched_yield();
    }
}

static uct_rc_address_t peer_address(void)
{
    uct_rc_address_t address = own_address(rc.iface);

    address.iface.id = PEER_ID;
    address.iface.handshake_qpn = 0xfffff0;
    return address;
}

static void deliver(unsigned flags, uint64_t key, input_t bits)
{
    uct_rc_iface_t *iface = rc.iface;
    uct_rc_datagram_t datagram = {.sender = peer_address(),
                                  .receiver_id = iface->super.id,
                                  .key = key,
                                  .from = {0xffff00 + key, 1},
                                  .segment_size = iface->settings.seg_size,
                                  .kind = flags & STEP_KIND,
                                  .mtu = iface->port.mtu,
                                  .read_depth = iface->read_depth,
                                  .host = "peer"};

    pthread_mutex_lock(&iface->conns.lock);
    const uct_rc_conn_t *conn = uct_rc_conn_by_key(iface, PEER_ID, key);
    if (conn != NULL && (flags & STEP_IS_ANSWER)) {
        datagram.to = conn->own;
    }
    pthread_mutex_unlock(&iface->conns.lock);
    flip(&datagram, sizeof(datagram), bits);
    rc.read(iface, &datagram,
            flags & STEP_CUT ? ucs_min(bits.length, sizeof(datagram)) : sizeof(datagram));
}

/* Starts or claims the connection. A message would only wait for the peer's timeouts. */
static void use_ep(uint64_t key)
{
    const uct_rc_address_t peer = peer_address();
    const uct_ep_params_t params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE |
                                                  UCT_EP_PARAM_FIELD_DEV_ADDR |
                                                  UCT_EP_PARAM_FIELD_IFACE_ADDR,
                                    .iface = &rc.iface->super.super,
                                    .dev_addr = (const uct_device_addr_t *)&peer.device,
                                    .iface_addr = (const uct_iface_addr_t *)&peer.iface};
    uct_completion_t *flush = &rc.flushes[rc.flush_count];

    if (rc.eps[key] != NULL || uct_ext_ep_create(&params, key, &rc.eps[key]) == UCS_OK) {
        rc.iface->super.driver->ep_connect(uct_base_ep(rc.eps[key]));
        *flush = (uct_completion_t){on_flushed, 1, UCS_OK};
        rc.flush_count += uct_ep_flush(rc.eps[key], 0, flush) == UCS_INPROGRESS;
    }
}

static void destroy_ep(uint64_t key)
{
    if (rc.eps[key] != NULL) {
        uct_ep_destroy(rc.eps[key]);
        rc.eps[key] = NULL;
    }
}

static void rc_run(input_t input)
{
    if (rc.md == NULL) {
        set_up_process();
    }
    rc.iface = iface_new();
    rc.flush_count = rc.flushes_done = 0;
    for (unsigned i = 0; i < MAX_STEPS && input.length > 0; i++) {
        const unsigned flags = take_number(&input, 1);
        const uint64_t key = !!(flags & STEP_OTHER_KEY);
        const input_t bits = take(&input, take_number(&input, 1));

        if ((flags & STEP_KIND) == STEP_CONNECT) {
            use_ep(key);
        } else if ((flags & STEP_KIND) == STEP_DESTROY) {
            destroy_ep(key);
        } else {
            deliver(flags, key, bits);
        }
        while (!(flags & STEP_HURRY) && uct_iface_progress(&rc.iface->super.super) > 0) {
        }
    }
    for (uint64_t key = 0; key < KEYS; key++) {
        destroy_ep(key);
    }
    uct_iface_close(&rc.iface->super.super);
    CHECK(rc.flushes_done == rc.flush_count);
}

/* Either side begins; then comes each kind of datagram, with room for flips. */
static void rc_generate(void)
{
    for (unsigned kind = 0; kind <= STEP_KIND; kind++) {
        for (unsigned way = 0; way < 4; way++) {
            uint8_t seed[6 + sizeof(uct_rc_datagram_t)] = {
                way & 1 ? STEP_CONNECT : UCT_RC_HELLO, 0,
                UCT_RC_HELLO | STEP_IS_ANSWER,         0,
                kind | (way & 2 ? STEP_IS_ANSWER : 0), sizeof(uct_rc_datagram_t)};
            add_seed(seed, sizeof(seed));
        }
    }
}

const target_t rc_target = {.name = "rc", .run = rc_run, .generate = rc_generate};

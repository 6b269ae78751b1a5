/*
 * The targets for worker addresses and packed keys. Input is a byte of flags, a change of length,
 * and the bits to flip in a genuine blob, which is then sealed again and used in earnest.
 */
#include "user.h"

#include <ucp/front/front.h>
#include <ucp/mem/rkey.h>

enum {
    SEALED_BROKEN = UCS_BIT(4), /* the flips come after the sealing. Lower bits are the variant */
    ADDRESS_OWN = UCS_BIT(5),
    ADDRESS_NETWORK_ONLY = UCS_BIT(6),
    ADDRESS_IN_HELLO = UCS_BIT(7),
    KEY_ALLOCATED = UCS_BIT(5),
    KEY_AT_END = UCS_BIT(6) /* operations go to the last bytes that the key claims */
};

#define SEED_LENGTH 400

/* The API passes no length, so a seal with a valid but wrong one needs room behind it. */
static void *forge(const void *genuine, size_t *length, unsigned flags, input_t input)
{
    const ssize_t wanted = (ssize_t)*length + (int8_t)take_number(&input, 1);
    const size_t size = ucs_max(wanted, (ssize_t)sizeof(ucp_wire_seal_t));
    void *blob = calloc(1, flags & SEALED_BROKEN ? UINT16_MAX : size);

    CHECK(blob != NULL);
    memcpy(blob, genuine, ucs_min(size, *length));
    flip(blob, size, input);
    if (!(flags & SEALED_BROKEN)) {
        ucp_wire_seal(blob, genuine, size);
    }
    *length = size;
    return blob;
}

/* Opens a connection below ucp, with the key that the flags give, and introduces it. */
static void say_hello(const void *address, size_t length, unsigned flags)
{
    CHECK(side_connect(&scene.peer, scene.user.address) == UCS_OK);
    ucp_ep_h ep = scene.peer.ep;
    ucp_wire_hello_t hello = {.key = ep->peer->key + UCP_WIRE_KEY_STEP,
                              .resource = ep->config->key.lanes[UCP_LANE_ORDERED].resource};
    uct_ep_params_t params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR |
                                            UCT_EP_PARAM_FIELD_IFACE_ADDR,
                              .iface = ucp_ep_iface(ep, UCP_LANE_ORDERED)->handle,
                              .dev_addr = (const uct_device_addr_t *)ep->peer->entries->bytes,
                              .iface_addr = ucp_address_entry_iface(ep->peer->entries)};
    uct_iov_t iov[] = {{.buffer = &hello, .length = sizeof(hello), .count = 1},
                       {.buffer = (void *)address, .length = length, .count = 1}};
    uct_ep_h lane;

    CHECK(uct_ext_ep_create(&params, hello.key + (flags & UCP_WIRE_KEY_SIDE), &lane) == UCS_OK);
    while (uct_ep_am_short_iov(lane, UCP_WIRE_HELLO, iov, 2) == UCS_ERR_NO_RESOURCE) {
        scene_settle();
    }
    scene_settle();
    uct_ep_destroy(lane);
}

static void address_run(input_t input)
{
    const unsigned flags = take_number(&input, 1);

    scene_begin("self,sm,tcp", flags % VARIANT_COUNT);
    ucp_address_head_t *genuine = ucp_address_copy(
        flags & ADDRESS_OWN ? scene.user.worker : scene.peer.worker, flags & ADDRESS_NETWORK_ONLY);
    size_t length = genuine->seal.length;
    void *address = forge(genuine, &length, flags, input);
    ucp_worker_address_attr_t attr = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};
    bool is_sound = ucp_worker_address_query(address, &attr) == UCS_OK;

    if (flags & ADDRESS_IN_HELLO) {
        say_hello(address, length, flags);
    } else if (side_connect(&scene.user, address) == UCS_OK) {
        CHECK(is_sound);
        user_post(OP_TAG_SEND, LAYOUT_CONTIGUOUS, 8, 0);
        user_post(OP_TAG_SEND, LAYOUT_IOV, 3000, 0);
        user_post(OP_AM_SEND, LAYOUT_CONTIGUOUS, 20000, 0);
        user_post(OP_TAG_RECV, LAYOUT_CONTIGUOUS, 8, 0);
        user_post(OP_FLUSH, LAYOUT_CONTIGUOUS, 0, 0);
        scene_settle();
    }
    free(address);
    free(genuine);
    scene_end();
}

static void use_key(unsigned flags)
{
    static const size_t sizes[] = {8, 100, 20000};
    const ucp_rkey_t *rkey = scene.rkey;
    void *local;

    for (size_t i = 0; i < ucs_array_size(sizes); i++) {
        scene.remote_address = rkey->address + (flags & KEY_AT_END ? rkey->length - sizes[i] : 0);
        user_post(OP_PUT, LAYOUT_CONTIGUOUS, sizes[i], 0);
        user_post(OP_GET, i % LAYOUT_COUNT, sizes[i], 0);
        user_post(i == 1 ? OP_PUT_SIGNAL : OP_FETCH_ADD, LAYOUT_CONTIGUOUS, 8, i / 2);
    }
    if (rkey->length > 0 &&
        ucp_rkey_ptr(scene.rkey, rkey->address + rkey->length - 1, &local) == UCS_OK) {
        const uct_mapping_t *mapping = rkey->mapped.handle;
        CHECK(local >= mapping->start && local < mapping->end);
    }
    user_post(OP_FLUSH, LAYOUT_CONTIGUOUS, 0, 0);
    scene_settle();
}

static void key_run(input_t input)
{
    const unsigned flags = take_number(&input, 1);
    const ucp_mem_map_params_t allocate = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                         UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                           .length = 32768,
                                           .flags = UCP_MEM_MAP_ALLOCATE};
    size_t length;
    void *genuine;

    scene_begin("sm", flags % VARIANT_COUNT);
    ucp_context_h owner = scene.peer.context;
    ucp_mem_h region = scene.peer_region;
    CHECK(!(flags & KEY_ALLOCATED) || ucp_mem_map(owner, &allocate, &region) == UCS_OK);
    CHECK(ucp_rkey_pack(owner, region, &genuine, &length) == UCS_OK);
    CHECK(side_connect(&scene.user, scene.peer.address) == UCS_OK);

    void *key = forge(genuine, &length, flags, input);
    ucs_status_t status = ucp_ep_rkey_unpack(scene.user.ep, key, &scene.rkey);
    free(key);
    ucp_rkey_buffer_release(genuine);
    if (status == UCS_OK) {
        use_key(flags);
    }
    scene_end();
    CHECK(!(flags & KEY_ALLOCATED) || ucp_mem_unmap(owner, region) == UCS_OK);
}

/* The genuine blob in each use, and then with one byte after another changed. */
static void sealed_generate(void)
{
    for (unsigned flags = 0; flags <= UINT8_MAX; flags += VARIANT_COUNT) {
        uint8_t seed[SEED_LENGTH] = {flags | (flags / VARIANT_COUNT)};
        add_seed(seed, sizeof(seed));
        for (size_t i = 1 + flags / VARIANT_COUNT; i < sizeof(seed) / 2; i += 16) {
            seed[i] = 0x81;
            add_seed(seed, i + 1);
            seed[i] = 0;
        }
    }
}

const target_t address_target = {
    .name = "address", .run = address_run, .generate = sealed_generate};
const target_t key_target = {.name = "key", .run = key_run, .generate = sealed_generate};

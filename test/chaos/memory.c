/*
 * One-sided operations. Every write goes to a place of its own, and the initiator watches the
 * target's window directly: a flush, a signal or a fenced flag must never be ahead of the data.
 */
#include "chaos.h"

#include <string.h>

enum {
    MAX_ELEMENTS = 40 /* more than a NIC takes in one list */
};

typedef struct {
    ucp_dt_local_sgl_t local;
    ucp_dt_remote_sgl_t remote;
    void *buffers[MAX_ELEMENTS];
    size_t lengths[MAX_ELEMENTS];
    uint64_t addresses[MAX_ELEMENTS];
    ucp_rkey_h keys[MAX_ELEMENTS];
} list_t;

static const uint64_t one = 1;
static ucp_mem_h region;
static size_t heap_used[RANKS];
static unsigned worker_flushes;

static struct gpu_buffer open_gpu_window(void)
{
    const struct gpu_buffer window = gpu_allocate(GPU_KIND_DEVICE, 0, sizeof(window_t));

    gpu_write(&window, 0, take_zeros(window.size), window.size);
    ledger->cards[rank].gpu_window = gpu_export(&window);
    return window;
}

void memory_init(void)
{
    const bool is_on_gpu = plan.has_gpu && roll(3) > 0;
    const bool allocates = !is_on_gpu && plan.bed == BED_SHM && roll(2);
    struct gpu_buffer window =
        is_on_gpu ? open_gpu_window()
                  : (struct gpu_buffer){.address = (uint8_t *)&ledger->windows[rank]};
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .address = allocates ? NULL : window.address,
                                   .length = sizeof(window_t),
                                   .flags = allocates ? UCP_MEM_MAP_ALLOCATE : 0};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    size_t size;
    void *key;

    REQUIRE(ucp_mem_map(context, &params, &region) == UCS_OK &&
                ucp_mem_query(region, &attr) == UCS_OK &&
                ucp_rkey_pack(context, region, &key, &size) == UCS_OK && size <= BLOB_SIZE,
            "cannot map a window");
    window.address = attr.address;
    gpu_write(&window, offsetof(window_t, readable), pattern + rank, MAX_SIZE);
    memcpy(ledger->cards[rank].key, key, size);
    ledger->cards[rank].window = (uintptr_t)attr.address;
    ucp_rkey_buffer_release(key);
}

static uint64_t address_of(const link_t *link, size_t offset)
{
    return ledger->cards[link->peer].window + offset;
}

/* We map a GPU window on the second GPU, so the library on the first must map it for itself. */
static struct gpu_buffer view_of(const link_t *link)
{
    static struct gpu_buffer imports[RANKS];
    const struct gpu_export *exported = &ledger->cards[link->peer].gpu_window;
    void *view = &ledger->windows[link->peer];

    if (exported->size != 0) {
        if (imports[link->peer].address == NULL) {
            imports[link->peer] = gpu_import(exported, 1);
        }
        return imports[link->peer];
    }
    if (address_of(link, 0) != (uintptr_t)view &&
        ucp_rkey_ptr(link->key, address_of(link, 0), &view) != UCS_OK) {
        view = NULL;
    }
    return (struct gpu_buffer){.kind = GPU_KIND_HOST, .address = view};
}

void memory_open(link_t *link)
{
    REQUIRE(ucp_ep_rkey_unpack(link->ep, ledger->cards[link->peer].key, &link->key) == UCS_OK,
            "cannot unpack the rkey of rank %d", link->peer);
    link->view = view_of(link);
    REQUIRE(link->view.address != NULL, "cannot reach the window of rank %d", link->peer);
}

void memory_cleanup(void)
{
    for (int i = 0; i < ROUNDS * RANKS; i++) {
        if (links[i / RANKS][i % RANKS].key != NULL) {
            ucp_rkey_destroy(links[i / RANKS][i % RANKS].key);
        }
    }
    REQUIRE(ucp_mem_unmap(context, region) == UCS_OK, "cannot unmap the window");
}

/* With a word behind it that must stay 0. */
static size_t take_place(const link_t *link, size_t length)
{
    const size_t start = heap_used[link->peer];

    heap_used[link->peer] += (length + 15) / 8 * 8;
    return offsetof(window_t, heaps) + (size_t)rank * HEAP_SIZE + start;
}

static write_t *new_write(link_t *link, size_t length)
{
    write_t *write = &link->writes[link->write_count++];

    length = heap_used[link->peer] + length < HEAP_SIZE * 7 / 8 ? length : length % 1000;
    *write = (write_t){.offset = take_place(link, length),
                       .length = length,
                       .bytes = pattern + roll(PATTERN_SIZE - MAX_SIZE)};
    return write;
}

/* The result lasts until the next call. */
static const uint8_t *look_at(const link_t *link, size_t offset, size_t length)
{
    static _Alignas(uint64_t) uint8_t copy[MAX_SIZE];

    if (link->view.kind == GPU_KIND_HOST) {
        return link->view.address + offset;
    }
    gpu_read(&link->view, offset, copy, length);
    return copy;
}

static uint64_t peek(const link_t *link, size_t offset)
{
    return __atomic_load_n((const uint64_t *)look_at(link, offset, 8), __ATOMIC_ACQUIRE);
}

static void require_landed(const link_t *link, const write_t *write, const char *what)
{
    require_bytes(what, look_at(link, write->offset, write->length), write->bytes, write->length);
    require_bytes("the gap behind a put", look_at(link, write->offset + write->length, 8), NULL, 8);
}

void memory_watch(link_t *link)
{
    /* A flush that has told of a loss lets later signals go. A fence promises nothing after one. */
    const bool may_have_lost =
        link->own->is_harmed && (link->flush_has_failed || worker_flushes > 0);

    for (write_t *write = link->writes; write < link->writes + link->write_count; write++) {
        const uint64_t flag = write->flag != 0 ? peek(link, write->flag) : 0;
        REQUIRE(flag <= 1, "a signal has been raised %lu times", flag);
        if (flag == 0 || write->was_seen || (write->is_fenced && link->own->is_harmed)) {
            continue;
        }
        write->was_seen = true;
        require_landed(link, write, "a put whose flag is up");
        for (unsigned i = link->landed;
             write->is_strong && !may_have_lost && &link->writes[i] < write; i++) {
            if (!link->writes[i].is_atomic || write->is_fenced) {
                require_landed(link, &link->writes[i], "a put before a fence or a strong signal");
            }
        }
    }
}

static void on_got(op_t *op)
{
    if (op->status == UCS_OK && !(op->follows_put && op->link->own->is_harmed)) {
        require_bytes(op->name, op->buffer, op->expected, op->size);
    }
}

static op_t *new_get(const char *name, link_t *link, size_t length, const uint8_t *expected)
{
    op_t *op = op_new(name, link, length, NULL);

    op->expected = expected;
    op->on_done = on_got;
    return op;
}

static void start_get(op_t *op, size_t offset)
{
    size_t count;
    void *data = op_data(op, &count);

    op_start(op, ucp_get_nbx(op->link->ep, data, count, address_of(op->link, offset), op->link->key,
                             &op->param));
}

void memory_get(link_t *link)
{
    if (link->write_count > 0 && roll(3) == 0) {
        const write_t *write = &link->writes[link->write_count - 1];
        op_t *op = new_get("a get behind a fence", link, write->length, write->bytes);
        op->follows_put = true;
        ucp_worker_fence(worker);
        start_get(op, write->offset);
    } else {
        const size_t length = roll_size(), start = roll(MAX_SIZE - length);
        start_get(new_get("a get", link, length, pattern + link->peer + start),
                  offsetof(window_t, readable) + start);
    }
}

static void *make_list(op_t *op, uint64_t address, size_t *count)
{
    list_t *list = take_zeros(sizeof(*list));
    uint8_t *place = op_place(op);
    size_t start = 0;

    *count = 1 + roll(roll(4) > 0 ? 6 : MAX_ELEMENTS);
    for (size_t i = 0; i < *count; start += list->lengths[i++]) {
        list->buffers[i] = place + start;
        list->lengths[i] = i == *count - 1 ? op->size - start : roll(op->size / *count + 1);
        list->addresses[i] = address + start;
        list->keys[i] = op->link->key;
    }
    list->local = (ucp_dt_local_sgl_t){.field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS |
                                                     UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
                                       .buffers = list->buffers,
                                       .lengths = list->lengths};
    list->remote = (ucp_dt_remote_sgl_t){.field_mask = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS |
                                                       UCP_DT_REMOTE_SGL_FIELD_RKEYS,
                                         .remote_addrs = list->addresses,
                                         .rkeys = list->keys};
    op->name = "list put";
    op->param.op_attr_mask |=
        UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE;
    op->param.datatype = op->param.remote_datatype = ucp_dt_make_sgl();
    op->param.remote = &list->remote;
    return &list->local;
}

void memory_put(link_t *link)
{
    write_t *write = new_write(link, roll_size());
    const uint64_t address = address_of(link, write->offset);
    const unsigned ending = roll(6); /* a signal, a strong one, a fenced flag, or none */
    size_t count;

    if (roll(6) == 0) {
        start_get(new_get("a get ahead of a put", link, write->length, NULL), write->offset);
    }
    op_t *op = op_new("put", link, write->length, write->bytes);
    void *data = roll(4) == 0 ? make_list(op, address, &count) : op_data(op, &count);

    write->flag = ending < 3 ? take_place(link, sizeof(one)) : 0;
    write->is_strong = ending > 0;
    write->is_fenced = ending == 2;
    if (ending < 2) {
        const ucpx_signal_t signal = {address_of(link, write->flag), link->key, 1,
                                      roll(3) ? UCPX_SIGNAL_ADD : UCPX_SIGNAL_SET,
                                      write->is_strong ? UCPX_SIGNAL_FLAG_STRONG : 0};
        op_start(op, ucpx_put_signal_nbx(link->ep, data, count, address, link->key, &signal,
                                         &op->param));
        return;
    }
    op_start(op, ucp_put_nbx(link->ep, data, count, address, link->key, &op->param));
    if (write->is_fenced) {
        op = op_new("flag put", link, sizeof(one), (const uint8_t *)&one);
        ucp_worker_fence(worker);
        op_start(op, ucp_put_nbx(link->ep, op->buffer, op->size, address_of(link, write->flag),
                                 link->key, &op->param));
    }
}

static void on_added(op_t *op)
{
    tally_t *tally = &ledger->tallies[op->link->peer][op->size / 8];
    uint64_t old = 0;

    memcpy(&old, op->buffer, op->size);
    if (op->status == UCS_OK) {
        REQUIRE(old < tally->issued && !tally->was_fetched[old],
                "an add has fetched %lu, which is impossible or was fetched before", old);
        tally->was_fetched[old] = true;
    }
}

/* The buffer is for the reply. A compare-swap brings its new value in it. */
static void start_atomic(op_t *op, ucp_atomic_op_t opcode, const void *operand, size_t offset)
{
    op->param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    op->param.op_attr_mask |= op->on_done != NULL ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0;
    op->param.datatype = ucp_dt_make_contig(op->size);
    op->param.reply_buffer = op_place(op);
    op_start(op, ucp_atomic_op_nbx(op->link->ep, opcode, operand, 1, address_of(op->link, offset),
                                   op->link->key, &op->param));
}

/* Either adds to a counter that others add to, or changes a fresh word from 0 to the operand. */
void memory_atomic(link_t *link)
{
    static const ucp_atomic_op_t opcodes[] = {UCP_ATOMIC_OP_CSWAP, UCP_ATOMIC_OP_SWAP,
                                              UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_OR,
                                              UCP_ATOMIC_OP_XOR};
    static const uint64_t zero;
    const unsigned is_wide = roll(2), which = roll(COUNT_OF(opcodes));
    const size_t size = 4 << is_wide;

    if (roll(2)) {
        op_t *op = op_new("add", link, size, NULL);
        op->on_done = roll(2) ? on_added : NULL;
        ledger->tallies[link->peer][is_wide].issued++;
        link->adds[is_wide]++;
        start_atomic(op, UCP_ATOMIC_OP_ADD, &one, offsetof(window_t, counters) + 8 * is_wide);
        return;
    }
    write_t *write = new_write(link, size);
    op_t *op = op_new("an atomic", link, size, write->bytes);
    write->is_atomic = true;
    op->on_done = which < 2 || roll(2) ? on_got : NULL;
    start_atomic(op, opcodes[which], which == 0 ? (const void *)&zero : write->bytes,
                 write->offset);
}

static void require_covered(link_t *link, const cover_t *cover)
{
    for (; link->landed < cover->writes; link->landed++) {
        const write_t *write = &link->writes[link->landed];
        require_landed(link, write, "a put or an atomic that was flushed");
        REQUIRE(write->flag == 0 || peek(link, write->flag) == 1, "a flushed signal is not 1");
    }
    for (int is_wide = 0; is_wide < 2; is_wide++) {
        tally_t *tally = &ledger->tallies[link->peer][is_wide];
        for (; link->confirmed_adds[is_wide] < cover->adds[is_wide];
             link->confirmed_adds[is_wide]++) {
            tally->confirmed++;
        }
        const uint32_t least = tally->confirmed;
        const uint64_t sum = peek(link, offsetof(window_t, counters) + 8 * is_wide);
        REQUIRE(sum >= least && sum <= tally->issued, "a counter is %lu after %u to %u adds", sum,
                least, tally->issued);
    }
}

/* A worker's flush cannot say whose error it reports. */
static void on_flushed(op_t *op)
{
    worker_flushes -= op->link == NULL;
    for (link_t *link = links[op->round]; link < links[op->round] + RANKS; link++) {
        if (!op->covers[link - links[op->round]].is_covered) {
            continue;
        }
        if (op->status != UCS_OK) {
            link->flush_has_failed |= link->own->is_harmed;
            op->is_excused |= op->link == NULL && link->own->is_harmed;
        } else if (!link->own->has_suffered && !link->flush_has_failed &&
                   !(link->own->is_harmed && (worker_flushes > 0 || link->own->is_broken))) {
            require_covered(link, &op->covers[link->peer]);
        }
    }
}

/* Makes the op vouch for all that has been issued on its link, or on every link. */
void memory_vouch(op_t *op)
{
    worker_flushes += op->link == NULL;
    op->round = this_round;
    op->on_done = on_flushed;
    for (int peer = 0; peer < RANKS; peer++) {
        const link_t *link = &links[this_round][peer];
        op->covers[peer] = (cover_t){op->link != NULL ? op->link == link : link->exists,
                                     link->write_count,
                                     {link->adds[0], link->adds[1]}};
    }
}

void memory_flush(link_t *link)
{
    op_t *op = op_new("flush", roll(4) > 0 ? link : NULL, 0, NULL);

    memory_vouch(op);
    op_start(op, op->link != NULL ? ucp_ep_flush_nbx(link->ep, &op->param)
                                  : ucp_worker_flush_nbx(worker, &op->param));
}

/* What holds for every operation: it completes once, fails only if harmed, and keeps to its buffer.
 */
#include "chaos.h"

#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    GUARD = 64,
    ARENA_SIZE = 64 << 20,
    MOST_SHOWN = 12
};

op_t ops[MAX_OPS];
unsigned op_count, op_clock;

static void show_open_ops(void)
{
    unsigned shown = 0;

    for (const op_t *op = ops; op < ops + op_count && shown < MOST_SHOWN; op++) {
        if (!op->is_done && op->link != NULL) {
            printf("rank %d: open: op %td, %s of %zu bytes, with rank %d in round %d%s\n", rank,
                   op - ops, op->name, op->size, op->link->peer, op->link->round,
                   op->is_cancelled ? ", cancelled" : "");
            shown++;
        }
    }
}

void fail(const char *format, ...)
{
    char text[512];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    printf("rank %d, round %d: %s\n", rank, this_round, text);
    show_open_ops();
    fflush(stdout);
    _exit(1);
}

size_t roll_size(void)
{
    const unsigned which = roll(100);
    return roll(which < 15   ? 17
                : which < 50 ? 300
                : which < 80 ? 10000
                : which < 94 ? 70000
                             : MAX_SIZE);
}

/* Pages that are never touched cost nothing, so a receive may have room for any message. */
void *take_zeros(size_t size)
{
    static uint8_t *next, *end;

    size = (size + GUARD + 7) / 8 * 8;
    if (size > (size_t)(end - next)) {
        next = mmap(NULL, ARENA_SIZE, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        REQUIRE(next != MAP_FAILED, "no memory: %m");
        madvise(next, ARENA_SIZE, MADV_NOHUGEPAGE);
        end = next + ARENA_SIZE;
    }
    next += size;
    return next - size;
}

/* NULL expects zeros. */
void require_bytes(const char *what, const uint8_t *got, const uint8_t *expected, size_t length)
{
    static uint8_t zeros[MAX_SIZE + GUARD];
    size_t at = 0;

    expected = expected != NULL ? expected : zeros;
    if (memcmp(got, expected, length) != 0) {
        while (at < length - 1 && got[at] == expected[at]) {
            at++;
        }
        fail("wrong data in %s: byte %zu of %zu is %u, not %u", what, at, length, got[at],
             expected[at]);
    }
}

static void on_sent(void *request, ucs_status_t status, void *op)
{
    op_complete(op, status);
}

op_t *op_new(const char *name, link_t *link, size_t size, const uint8_t *bytes)
{
    REQUIRE(op_count < MAX_OPS, "too many operations");
    op_t *op = &ops[op_count++];

    *op = (op_t){.name = name, .link = link, .size = size, .used = size};
    op->buffer = take_zeros(size);
    if (bytes != NULL) {
        memcpy(op->buffer, bytes, size);
    }
    op->param = (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_FLAGS | (roll(8) == 0 ? UCP_OP_ATTR_FLAG_NO_IMM_CMPL : 0),
        .cb.send = on_sent,
        .user_data = op};
    return op;
}

/* A generic datatype whose buffer and state are the op. */
static void *start_unpack(void *unused, void *op, size_t count)
{
    ((op_t *)op)->open_states++;
    return op;
}

static void *start_pack(void *unused, const void *op, size_t count)
{
    return start_unpack(unused, (void *)op, count);
}

static size_t packed_size(void *op)
{
    return ((op_t *)op)->size;
}

static size_t pack(void *state, size_t offset, void *dest, size_t most)
{
    const op_t *op = state;
    const size_t length = op->size - offset < most ? op->size - offset : most;

    REQUIRE(op->open_states == 1 && offset <= op->size, "%s is packed out of turn", op->name);
    memcpy(dest, op->buffer + offset, length);
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *source, size_t length)
{
    const op_t *op = state;

    REQUIRE(op->open_states == 1 && offset + length <= op->size, "%s is unpacked out of turn",
            op->name);
    memcpy(op->buffer + offset, source, length);
    return UCS_OK;
}

static void finish(void *op)
{
    ((op_t *)op)->open_states--;
}

static ucp_datatype_t generic_datatype(void)
{
    static const ucp_generic_dt_ops_t calls = {start_pack, start_unpack, packed_size,
                                               pack,       unpack,       finish};
    static ucp_datatype_t datatype;

    REQUIRE(datatype != 0 || ucp_dt_create_generic(&calls, NULL, &datatype) == UCS_OK,
            "no datatype");
    return datatype;
}

uint8_t *op_place(op_t *op)
{
    static const enum gpu_kind kinds[] = {GPU_KIND_DEVICE,  GPU_KIND_DEVICE, GPU_KIND_DEVICE,
                                          GPU_KIND_DEVICE,  GPU_KIND_VMM,    GPU_KIND_VMM,
                                          GPU_KIND_MANAGED, GPU_KIND_POOL,   GPU_KIND_PINNED};

    if (!plan.has_gpu || roll(3) == 0) {
        return op->buffer;
    }
    op->on_gpu = gpu_allocate(kinds[roll(COUNT_OF(kinds))], 0, op->size + GUARD);
    gpu_write(&op->on_gpu, 0, op->buffer, op->on_gpu.size);
    return op->on_gpu.address;
}

/* Most of a receive that has room for any message is unused, and is not worth reading. */
static void fetch_from_gpu(op_t *op)
{
    const size_t length = op->size == MAX_SIZE ? op->info.length : op->size;

    if (op->on_gpu.address != NULL) {
        gpu_read(&op->on_gpu, 0, op->buffer, length + GUARD);
    }
}

/* A buffer that is freed has its address used again. One that is kept shows a late write. */
static void wipe_on_gpu(op_t *op)
{
    if (op->on_gpu.address != NULL) {
        gpu_write(&op->on_gpu, 0, op->buffer, op->used);
        if (op->size == MAX_SIZE || roll(2)) {
            gpu_free(&op->on_gpu);
            op->on_gpu.address = NULL;
        }
    }
}

void *op_data(op_t *op, size_t *count)
{
    size_t start = 0;

    *count = op->size;
    if (roll(4) > 0) {
        return op_place(op);
    }
    op->param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    if (roll(3) == 0) {
        op->param.datatype = generic_datatype();
        return op;
    }
    uint8_t *place = op_place(op);
    *count = 1 + roll(COUNT_OF(op->iov));
    for (size_t i = 0; i < *count; start += op->iov[i++].length) {
        size_t rest = op->size - start;
        op->iov[i] =
            (ucp_dt_iov_t){place + start, i == *count - 1 ? rest : roll(rest + 1) >> roll(12)};
    }
    op->param.datatype = ucp_dt_make_iov();
    return op->iov;
}

void op_start(op_t *op, ucs_status_ptr_t result)
{
    if (!UCS_PTR_IS_PTR(result)) {
        op_complete(op, UCS_PTR_STATUS(result));
    } else if (op->is_done) {
        ucp_request_free(result);
    } else {
        op->request = result;
    }
}

/* Wiping the buffer spoils whatever still reads it, and shows whatever writes it later. */
void op_complete(op_t *op, ucs_status_t status)
{
    REQUIRE(!op->is_done, "op %td, %s, has completed twice", op - ops, op->name);
    REQUIRE(op->open_states == 0, "%s has not finished its datatype once", op->name);
    op->is_done = true;
    op->done_time = ++op_clock;
    op->status = status;
    op->is_excused = op->is_cancelled && status == UCS_ERR_CANCELED;
    fetch_from_gpu(op);
    if (op->on_done != NULL) {
        op->on_done(op);
    }
    if (status != UCS_OK && !op->is_excused) {
        REQUIRE(op->link != NULL && op->link->own->is_harmed,
                "op %td, %s of %zu bytes with rank %d, has failed for no reason: %s", op - ops,
                op->name, op->used, op->link != NULL ? op->link->peer : -1,
                ucs_status_string(status));
        op->link->own->has_suffered = true;
        ledger->errors++;
    }
    ledger->completions++;
    memset(op->buffer, 0, op->used);
    wipe_on_gpu(op);
    if (op->request != NULL) {
        ucp_request_free(op->request);
        rank_on_callback();
    }
}

void op_cancel(op_t *op)
{
    if (op->may_cancel && !op->is_done && !op->is_cancelled) {
        op->is_cancelled = true;
        op->cancel_time = ++op_clock;
        ucp_request_cancel(worker, op->request);
    }
}

void ops_require_buffers_untouched(void)
{
    char what[128];

    for (op_t *op = ops; op < ops + op_count; op++) {
        fetch_from_gpu(op);
        snprintf(what, sizeof(what), "the buffer of op %td, %s, since it completed (%s)", op - ops,
                 op->name, ucs_status_string(op->status));
        require_bytes(what, op->buffer, NULL, op->used + GUARD);
    }
}

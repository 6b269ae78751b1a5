/*
 * The floor, for pair.h: the ping-pong and the stream with no library, no matching and no requests.
 *
 *     line    one slot of shared memory for each direction, so for a ping-pong only
 *     ring    a ring of such slots, which a long message passes through in pieces
 *     cma     each side copies half of the message, straight between the two buffers
 *     socket  a TCP connection over loopback, polled without blocking
 */
#include "pair.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    RING_BYTES = 256 << 10,
    PIECE_BYTES = 16 << 10
};

typedef enum {
    LINE,
    RING,
    CMA,
    SOCKET
} way_t;

typedef struct {
    _Atomic uint64_t sequence; /* written last, and in the same cache line as the first bytes */
    uint8_t data[];
} slot_t;

/* What one side writes. Neighbouring cache lines are fetched in pairs, hence the alignment. */
typedef struct {
    _Alignas(128) _Atomic uint64_t consumed;
    _Alignas(128) _Atomic uint64_t steps; /* of cma: odd once `buffer` is set, even once copied */
    void *buffer;
    _Alignas(4096) uint8_t slots[RING_BYTES];
} board_t;

static board_t *boards, *mine, *theirs;
static size_t slot_bytes, slot_count, send_offset, receive_offset;
static uint64_t produced, consumed, credit;
static pid_t peer;
static int connection;

static slot_t *next_slot(board_t *board, size_t *offset)
{
    slot_t *slot = (slot_t *)(board->slots + *offset);

    *offset = *offset + slot_bytes == slot_count * slot_bytes ? 0 : *offset + slot_bytes;
    return slot;
}

static void ring_send(const uint8_t *data, size_t length)
{
    for (size_t piece; length > 0; data += piece, length -= piece) {
        slot_t *slot = next_slot(mine, &send_offset);

        while (slot_count > 1 && produced == credit) {
            credit = atomic_load_explicit(&theirs->consumed, memory_order_acquire) + slot_count;
        }
        piece = length < PIECE_BYTES ? length : PIECE_BYTES;
        memcpy(slot->data, data, piece);
        atomic_store_explicit(&slot->sequence, ++produced, memory_order_release);
    }
}

static void ring_receive(uint8_t *data, size_t length)
{
    for (size_t piece; length > 0; data += piece, length -= piece) {
        slot_t *slot = next_slot(theirs, &receive_offset);

        while (atomic_load_explicit(&slot->sequence, memory_order_acquire) != consumed + 1) {
        }
        piece = length < PIECE_BYTES ? length : PIECE_BYTES;
        memcpy(data, slot->data, piece);
        atomic_store_explicit(&mine->consumed, ++consumed, memory_order_release);
    }
}

static void cma_step(void)
{
    for (uint64_t step = ++mine->steps; theirs->steps < step;) {
    }
}

static void cma_copy_half(uint8_t *data, size_t offset, size_t length,
                          __typeof__(process_vm_readv) *copy)
{
    mine->buffer = data;
    cma_step();
    struct iovec local = {data + offset, length};
    struct iovec remote = {(uint8_t *)theirs->buffer + offset, length};
    if (copy(peer, &local, 1, &remote, 1, 0) != (ssize_t)length) {
        err(EXIT_UNAVAILABLE, "cma");
    }
    cma_step();
}

static size_t bytes_moved(ssize_t result)
{
    if (result == 0 || (result < 0 && errno != EAGAIN)) {
        errx(1, "the connection broke");
    }
    return result < 0 ? 0 : result;
}

static void send_bytes(way_t way, uint8_t *data, size_t length)
{
    if (way == CMA) {
        cma_copy_half(data, 0, length / 2, process_vm_writev);
    } else if (way == SOCKET) {
        for (size_t done = 0; done < length;) {
            done += bytes_moved(send(connection, data + done, length - done, MSG_DONTWAIT));
        }
    } else {
        ring_send(data, length);
    }
}

static void receive_bytes(way_t way, uint8_t *data, size_t length)
{
    if (way == CMA) {
        cma_copy_half(data, length / 2, length - length / 2, process_vm_readv);
    } else if (way == SOCKET) {
        for (size_t done = 0; done < length;) {
            done += bytes_moved(recv(connection, data + done, length - done, MSG_DONTWAIT));
        }
    } else {
        ring_receive(data, length);
    }
}

static void send_message(uint8_t *buffer)
{
    send_bytes(side.pattern->needs, stamp_next(buffer), side.size);
}

static void receive_message(uint8_t *buffer)
{
    receive_bytes(side.pattern->needs, buffer, side.size);
    expect_next(buffer);
}

static unsigned ping(void)
{
    send_message(side.buffers[0]);
    receive_message(side.buffers[1]);
    return 2;
}

static void pong(void)
{
    receive_message(side.buffers[1]);
    send_message(side.buffers[0]);
}

static way_t way_of_reply(void)
{
    return side.pattern->needs == SOCKET ? SOCKET : RING;
}

static unsigned source(void)
{
    uint8_t reply;

    for (unsigned i = 0; i < side.window; i++) {
        send_message(side.buffers[i]);
    }
    receive_bytes(way_of_reply(), &reply, 1);
    return side.window;
}

static void sink(void)
{
    uint8_t reply = 0;

    for (unsigned i = 0; i < side.window; i++) {
        receive_message(side.buffers[i]);
    }
    send_bytes(way_of_reply(), &reply, 1);
}

static void connect_sockets(void)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    struct sockaddr *own = (struct sockaddr *)&address;
    socklen_t length = sizeof(address);
    int on = 1;

    connection = socket(AF_INET, SOCK_STREAM, 0);
    if (side.rank == 0) {
        if (bind(connection, own, length) || listen(connection, 1) ||
            getsockname(connection, own, &length)) {
            err(1, "cannot listen on loopback");
        }
        pair_swap(own, length);
        connection = accept(connection, NULL, NULL);
    } else if (connect(connection, pair_swap(own, length), length) != 0) {
        err(1, "cannot connect over loopback");
    }
    if (setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) != 0) {
        err(1, "TCP_NODELAY");
    }
}

static void open_side(void)
{
    pid_t own = getpid();

    mine = &boards[side.rank];
    theirs = &boards[!side.rank];
    /* Under Yama, the parent's other child may then attach. */
    prctl(PR_SET_PTRACER, getppid());
    memcpy(&peer, pair_swap(&own, sizeof(own)), sizeof(peer));
    if (side.pattern->needs == SOCKET) {
        connect_sockets();
    }
}

static void cut_slots(void)
{
    size_t piece = side.size < PIECE_BYTES ? side.size : PIECE_BYTES;

    if (slot_bytes != 0 || (side.pattern->needs == LINE && piece < side.size)) {
        errx(2, "the floor takes one size in a run, and a line at most %d bytes", PIECE_BYTES);
    }
    slot_bytes = (sizeof(slot_t) + piece + 63) & ~(size_t)63;
    slot_count = side.pattern->needs == LINE ? 1 : RING_BYTES / slot_bytes;
}

static const pattern_t patterns[] = {
    {"line_lat", ping, pong, NULL, LINE},      {"ring_lat", ping, pong, NULL, RING},
    {"ring_bw", source, sink, NULL, RING},     {"cma_lat", ping, pong, NULL, CMA},
    {"cma_bw", source, sink, NULL, CMA},       {"socket_lat", ping, pong, NULL, SOCKET},
    {"socket_bw", source, sink, NULL, SOCKET}, {0},
};

const medium_t medium = {.patterns = patterns, .open = open_side, .resize = cut_slots};

int main(int argc, char **argv)
{
    boards = allocate_shared(2 * sizeof(board_t));
    pair_main(argc, argv);
}

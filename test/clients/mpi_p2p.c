/* Point-to-point cases. Unless one says otherwise, each rank sends right and receives from the
 * left. */
#include "mpi_cases.h"

#include <stdlib.h>
#include <string.h>

typedef int send_fn(const void *, int, MPI_Datatype, int, int, MPI_Comm);
typedef int start_send_fn(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

enum {
    SIZES = COUNT_OF(client_sizes)
};

/* One message of every size, in each direction. The i-th of rank r has the seed r + i. */
typedef struct {
    void *out[SIZES], *in[SIZES];
    MPI_Request sends[SIZES], receives[SIZES];
    MPI_Status statuses[SIZES];
} batch_t;

static void expect_status(const MPI_Status *status, int source, int tag, size_t size)
{
    int count;

    MPI_Get_count(status, MPI_BYTE, &count);
    EXPECT_EQ(count, size);
    EXPECT_EQ(status->MPI_SOURCE, source);
    EXPECT_EQ(status->MPI_TAG, tag);
}

static void batch_init(batch_t *batch)
{
    for (int i = 0; i < SIZES; i++) {
        batch->out[i] = client_payload(client_sizes[i], rank + i);
        batch->in[i] = client_blank(client_sizes[i]);
        batch->sends[i] = batch->receives[i] = MPI_REQUEST_NULL;
    }
}

/* Largest first, so that a quick small message would overtake if it could. */
static void batch_send(batch_t *batch, start_send_fn *start, int target)
{
    for (int i = SIZES - 1; i >= 0; i--) {
        start(batch->out[i], client_sizes[i], MPI_BYTE, target, i, WORLD, &batch->sends[i]);
    }
}

/* Posts the receives before any rank goes on. Each has room for one byte more than will come. */
static void batch_expect(batch_t *batch, int source)
{
    for (int i = 0; i < SIZES; i++) {
        MPI_Irecv(batch->in[i], client_sizes[i] + 1, MPI_BYTE, source, i, WORLD,
                  &batch->receives[i]);
    }
    MPI_Barrier(WORLD);
}

static void batch_finish(batch_t *batch, int source)
{
    for (int i = 0; i < SIZES; i++) {
        if (batch->receives[i] != MPI_REQUEST_NULL) {
            /* NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): it cannot see the null case */
            MPI_Wait(&batch->receives[i], &batch->statuses[i]);
        }
        expect_status(&batch->statuses[i], source, i, client_sizes[i]);
        EXPECT_PAYLOAD(batch->in[i], client_sizes[i], source + i);
        free(batch->in[i]);
    }
    for (int i = 0; i < SIZES; i++) {
        MPI_Wait(&batch->sends[i], MPI_STATUS_IGNORE);
        free(batch->out[i]);
    }
}

static void attach_send_buffer(void)
{
    enum {
        ROOM = 4 * CLIENT_MAX_SIZE
    };

    MPI_Buffer_attach(client_blank(ROOM), ROOM);
}

static void detach_send_buffer(void)
{
    void *buffer;
    int size;

    MPI_Buffer_detach(&buffer, &size);
    free(buffer);
}

static void blocking_sends(void)
{
    send_fn *const modes[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    batch_t batch;

    attach_send_buffer();
    for (size_t mode = 0; mode < COUNT_OF(modes); mode++) {
        batch_init(&batch);
        batch_expect(&batch, left);
        for (int i = 0; i < SIZES; i++) {
            modes[mode](batch.out[i], client_sizes[i], MPI_BYTE, right, i, WORLD);
            client_erase(batch.out[i], client_sizes[i]);
        }
        batch_finish(&batch, left);
    }
    detach_send_buffer();
}

static void expected_messages(void)
{
    start_send_fn *const modes[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend};
    batch_t batch;

    attach_send_buffer();
    for (size_t mode = 0; mode < COUNT_OF(modes); mode++) {
        batch_init(&batch);
        batch_expect(&batch, left);
        batch_send(&batch, modes[mode], right);
        batch_finish(&batch, left);
    }
    detach_send_buffer();
}

static void unexpected_messages(void)
{
    start_send_fn *const modes[] = {MPI_Isend, MPI_Issend, MPI_Ibsend};
    batch_t batch;

    attach_send_buffer();
    for (size_t mode = 0; mode < COUNT_OF(modes); mode++) {
        batch_init(&batch);
        batch_send(&batch, modes[mode], right);
        MPI_Barrier(WORLD);
        for (int i = 0; i < SIZES; i++) {
            MPI_Recv(batch.in[i], client_sizes[i], MPI_BYTE, left, i, WORLD, &batch.statuses[i]);
        }
        batch_finish(&batch, left);
    }
    detach_send_buffer();
}

static void messages_to_self(void)
{
    batch_t batch;

    batch_init(&batch);
    batch_send(&batch, MPI_Isend, rank);
    batch_expect(&batch, rank);
    batch_finish(&batch, rank);
}

static void synchronous_sends_wait(void)
{
    batch_t batch;
    int index, done;

    batch_init(&batch);
    batch_send(&batch, MPI_Issend, right);
    MPI_Barrier(WORLD);
    MPI_Barrier(WORLD);
    MPI_Testany(SIZES, batch.sends, &index, &done, MPI_STATUS_IGNORE);
    EXPECT_EQ(done, 0);
    MPI_Barrier(WORLD);
    batch_expect(&batch, left);
    batch_finish(&batch, left);
}

static void any_tag_keeps_order(void)
{
    batch_t batch;

    batch_init(&batch);
    batch_send(&batch, MPI_Isend, right);
    for (int i = SIZES - 1; i >= 0; i--) {
        MPI_Irecv(batch.in[i], client_sizes[i], MPI_BYTE, left, MPI_ANY_TAG, WORLD,
                  &batch.receives[i]);
    }
    batch_finish(&batch, left);
}

static void receives_match_in_posting_order(void)
{
    const int sources[] = {MPI_ANY_SOURCE, left, left, MPI_ANY_SOURCE, left};
    const int tags[] = {7, MPI_ANY_TAG, 7, MPI_ANY_TAG, 7};
    enum {
        COUNT = COUNT_OF(tags)
    };
    MPI_Request requests[COUNT];
    MPI_Status statuses[COUNT];
    int values[COUNT];

    for (int i = 0; i < COUNT; i++) {
        MPI_Irecv(&values[i], 1, MPI_INT, sources[i], tags[i], WORLD, &requests[i]);
    }
    MPI_Barrier(WORLD);
    for (int i = 0; i < COUNT; i++) {
        MPI_Send(&i, 1, MPI_INT, right, 7, WORLD);
    }
    MPI_Waitall(COUNT, requests, statuses);
    for (int i = 0; i < COUNT; i++) {
        expect_status(&statuses[i], left, 7, sizeof(int));
        EXPECT_EQ(values[i], i);
    }
}

/* Every other rank sends rank 0 one message of each size. */
static void any_source_keeps_each_order(void)
{
    int *next = calloc(ranks, sizeof(*next));
    void *buffer = client_blank(CLIENT_MAX_SIZE);
    MPI_Status status;

    for (int i = 0; rank != 0 && i < SIZES; i++) {
        client_fill(buffer, client_sizes[i], rank + i);
        MPI_Send(buffer, client_sizes[i], MPI_BYTE, 0, i, WORLD);
    }
    for (int count = 0; rank == 0 && count < (ranks - 1) * SIZES; count++) {
        int source = MPI_ANY_SOURCE;

#if defined(MPICH_NUMVERSION) && MPICH_NUMVERSION >= 50000000
        /* It hangs, on any UCX, if a short message already waits for such a receive. */
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        source = status.MPI_SOURCE;
#endif
        MPI_Recv(buffer, CLIENT_MAX_SIZE, MPI_BYTE, source, MPI_ANY_TAG, WORLD, &status);
        source = status.MPI_SOURCE;
        int i = next[source]++;
        expect_status(&status, source, i, client_sizes[i]);
        EXPECT_PAYLOAD(buffer, client_sizes[i], source + i);
        client_erase(buffer, client_sizes[i]);
    }
    free(buffer);
    free(next);
}

static void probes(void)
{
    batch_t batch;
    MPI_Status status;
    int found;

    batch_init(&batch);
    batch_send(&batch, MPI_Isend, right);
    for (int i = SIZES - 1; i >= 0; i--) {
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        expect_status(&status, left, i, client_sizes[i]);
        MPI_Iprobe(left, i, WORLD, &found, &status);
        EXPECT_EQ(found, 1);
        MPI_Recv(batch.in[i], client_sizes[i], MPI_BYTE, left, i, WORLD, &batch.statuses[i]);
    }
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
    EXPECT_EQ(found, 0);
    batch_finish(&batch, left);
}

static void matched_probes(void)
{
    MPI_Message messages[SIZES];
    MPI_Status status;
    batch_t batch;
    int found;

    batch_init(&batch);
    batch_send(&batch, MPI_Issend, right);
    for (int i = SIZES - 1; i >= 0; i--) {
        MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &messages[i], &status);
        expect_status(&status, left, i, client_sizes[i]);
        MPI_Iprobe(left, i, WORLD, &found, &status);
        EXPECT_EQ(found, 0);
    }
    for (int i = 0; i < SIZES; i++) {
        if (i % 2 == 0) {
            MPI_Mrecv(batch.in[i], client_sizes[i], MPI_BYTE, &messages[i], &batch.statuses[i]);
        } else {
            MPI_Imrecv(batch.in[i], client_sizes[i], MPI_BYTE, &messages[i], &batch.receives[i]);
        }
    }
    batch_finish(&batch, left);
}

static void cancelled_receives_match_nothing(void)
{
    MPI_Request request;
    MPI_Status status;
    int lost = -1, value = -1, cancelled;

    MPI_Irecv(&lost, 1, MPI_INT, left, 1, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    EXPECT_EQ(cancelled, 1);

    /* Once the send is done, the receive has matched and is past cancelling. */
    MPI_Irecv(&value, 1, MPI_INT, left, 1, WORLD, &request);
    MPI_Barrier(WORLD);
    MPI_Ssend(&rank, 1, MPI_INT, right, 1, WORLD);
    MPI_Barrier(WORLD);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    EXPECT_EQ(cancelled, 0);
    EXPECT_EQ(value, left);
    EXPECT_EQ(lost, -1);
}

static void truncation(void)
{
    MPI_Request request;
    int class;

    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 2; i < SIZES; i += 3) {
        size_t size = client_sizes[i];
        uint8_t *out = client_payload(size, 0), *in = client_blank(size);

        MPI_Isend(out, size, MPI_BYTE, right, i, WORLD, &request);
        MPI_Error_class(MPI_Recv(in, size - 1, MPI_BYTE, left, i, WORLD, MPI_STATUS_IGNORE),
                        &class);
        EXPECT_EQ(class, MPI_ERR_TRUNCATE);
        EXPECT_PAYLOAD(in + size - 1, 0, 0);
        EXPECT_EQ(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_SUCCESS);
        free(out);
        free(in);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Integers in blocks with a gap of one after each, or with no gaps if the block is 0. */
typedef struct {
    int block;
    int *memory;
    MPI_Datatype type; /* by absolute address, for MPI_BOTTOM */
} layout_t;

static int *layout_at(const layout_t *layout, int i)
{
    return &layout->memory[layout->block ? i + i / layout->block : i];
}

static layout_t layout_create(int count, int block)
{
    layout_t layout = {.block = block, .memory = client_blank(2 * sizeof(int) * count)};
    MPI_Datatype vector;
    MPI_Aint address;

    MPI_Type_vector(block ? count / block : 1, block ? block : count, block + 1, MPI_INT, &vector);
    MPI_Get_address(layout.memory, &address);
    MPI_Type_create_hindexed_block(1, 1, &address, vector, &layout.type);
    MPI_Type_commit(&layout.type);
    MPI_Type_free(&vector);
    return layout;
}

static void exchange_layouts(int count, int send_block, int receive_block)
{
    layout_t out = layout_create(count, send_block), in = layout_create(count, receive_block);
    MPI_Request requests[2];
    MPI_Status statuses[2];

    for (int i = 0; i < count; i++) {
        *layout_at(&out, i) = i * ranks + rank;
    }
    MPI_Isend(MPI_BOTTOM, 1, out.type, right, 0, WORLD, &requests[0]);
    MPI_Irecv(MPI_BOTTOM, 1, in.type, left, 0, WORLD, &requests[1]);
    MPI_Type_free(&out.type);
    MPI_Type_free(&in.type);
    MPI_Waitall(2, requests, statuses);

    for (int i = 0; i < count; i++) {
        EXPECT_EQ(*layout_at(&in, i), i * ranks + left);
        *layout_at(&in, i) = -1;
    }
    for (int i = 0; i < 2 * count; i++) {
        EXPECT_EQ(in.memory[i], -1);
    }
    free(out.memory);
    free(in.memory);
}

static void derived_datatypes(void)
{
    for (int count = 30; count <= 300000; count *= 100) {
        exchange_layouts(count, 3, 0);
        exchange_layouts(count, 0, 5);
        exchange_layouts(count, 1, 3);
        exchange_layouts(count, 5, count / 6); /* long blocks, which MPICH 5 takes as an IOV */
    }
}

static void persistent_requests(void)
{
    batch_t batch;

    batch_init(&batch);
    batch_send(&batch, MPI_Send_init, right);
    for (int round = 0; round < 3; round++) {
        MPI_Startall(SIZES, batch.sends);
        for (int i = 0; i < SIZES; i++) {
            client_erase(batch.in[i], client_sizes[i]);
            MPI_Recv(batch.in[i], client_sizes[i], MPI_BYTE, left, i, WORLD, &batch.statuses[i]);
        }
        for (int i = 0; i < SIZES; i++) {
            MPI_Wait(&batch.sends[i], MPI_STATUS_IGNORE);
        }
    }
    for (int i = 0; i < SIZES; i++) {
        MPI_Request_free(&batch.sends[i]);
    }
    batch_finish(&batch, left);
}

/* More than a transport's queue holds, all waiting, then taken last first. */
static void flood(void)
{
    enum {
        COUNT = 3000,
        SIZE = 200
    };
    static MPI_Request requests[COUNT];
    static uint8_t out[COUNT][SIZE], in[SIZE + 1];

    for (int i = 0; i < COUNT; i++) {
        client_fill(out[i], SIZE, rank + i);
        MPI_Isend(out[i], SIZE, MPI_BYTE, right, i, WORLD, &requests[i]);
    }
    for (int i = COUNT - 1; i >= 0; i--) {
        client_erase(in, SIZE);
        MPI_Recv(in, SIZE, MPI_BYTE, left, i, WORLD, MPI_STATUS_IGNORE);
        EXPECT_PAYLOAD(in, SIZE, left + i);
    }
    for (int i = 0; i < COUNT; i++) {
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    }
}

const client_case_t p2p_cases[] = {
    {"blocking sends in every mode", blocking_sends},
    {"expected messages in every mode", expected_messages},
    {"unexpected messages in every mode", unexpected_messages},
    {"messages to self", messages_to_self},
    {"synchronous sends wait for their receives", synchronous_sends_wait},
    {"any tag keeps the order of sending", any_tag_keeps_order},
    {"receives match in posting order", receives_match_in_posting_order},
    {"any source keeps each sender's order", any_source_keeps_each_order},
    {"probes", probes},
    {"matched probes", matched_probes},
    {"cancelled receives match nothing", cancelled_receives_match_nothing},
    {"truncation", truncation},
    {"derived datatypes", derived_datatypes},
    {"persistent requests", persistent_requests},
    {"a flood of unexpected messages", flood},
    {NULL, NULL},
};

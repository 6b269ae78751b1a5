/* Cases in which several threads of each rank call MPI at once. */
#include "mpi_cases.h"

#include <pthread.h>
#include <stdlib.h>

enum {
    THREADS = 3,
    ROUNDS = 8
};

typedef struct {
    int index;
    MPI_Comm comm;
    int64_t sum;
} thread_t;

static thread_t threads[THREADS];
static pthread_barrier_t together;
static MPI_Win window;

/* Returns the total of the threads' sums. */
static int64_t run_threads(void *(*body)(void *))
{
    pthread_t handles[THREADS];
    int64_t total = 0;

    pthread_barrier_init(&together, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) {
        threads[i].index = i;
        threads[i].sum = 0;
        EXPECT_EQ(pthread_create(&handles[i], NULL, body, &threads[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(handles[i], NULL);
        total += threads[i].sum;
    }
    pthread_barrier_destroy(&together);
    return total;
}

static void *exchange_own_tag(void *argument)
{
    int tag = ((thread_t *)argument)->index;

    pthread_barrier_wait(&together);
    for (size_t i = 0; i < COUNT_OF(client_sizes); i++) {
        size_t size = client_sizes[i];
        void *out = client_payload(size, rank + 10 * tag), *in = client_blank(size);

        MPI_Sendrecv(out, size, MPI_BYTE, right, tag, in, size, MPI_BYTE, left, tag, WORLD,
                     MPI_STATUS_IGNORE);
        EXPECT_PAYLOAD(in, size, left + 10 * tag);
        free(out);
        free(in);
    }
    return NULL;
}

static void a_tag_for_each_thread(void)
{
    run_threads(exchange_own_tag);
}

/* A message's tag gives its size and seed, since any thread may take it. */
static void *compete_for_messages(void *argument)
{
    enum {
        COUNT = 50,
        STEP = 300
    };
    thread_t *thread = argument;
    MPI_Request requests[COUNT];
    MPI_Message message;
    MPI_Status status;
    void *out[COUNT];

    pthread_barrier_wait(&together);
    for (int i = 0; i < COUNT; i++) {
        int tag = thread->index * COUNT + i;

        out[i] = client_payload(tag * STEP, tag);
        MPI_Isend(out[i], tag * STEP, MPI_BYTE, right, tag, WORLD, &requests[i]);
        thread->sum -= tag;
    }
    for (int i = 0; i < COUNT; i++) {
        MPI_Mprobe(left, MPI_ANY_TAG, WORLD, &message, &status);
        int tag = status.MPI_TAG;
        void *in = client_blank(tag * STEP);

        MPI_Mrecv(in, tag * STEP, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        EXPECT_PAYLOAD(in, tag * STEP, tag);
        free(in);
        thread->sum += tag;
    }
    for (int i = 0; i < COUNT; i++) {
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        free(out[i]);
    }
    return NULL;
}

static void each_message_goes_to_one_thread(void)
{
    EXPECT_EQ(run_threads(compete_for_messages), 0);
}

static void *reduce_on_own_communicator(void *argument)
{
    thread_t *thread = argument;

    pthread_barrier_wait(&together);
    for (int round = 0; round < ROUNDS; round++) {
        int value = 100 * thread->index + round, total;

        MPI_Allreduce(&value, &total, 1, MPI_INT, MPI_SUM, thread->comm);
        EXPECT_EQ(total, value * ranks);
    }
    return NULL;
}

static void concurrent_collectives(void)
{
    for (int i = 0; i < THREADS; i++) {
        MPI_Comm_dup(WORLD, &threads[i].comm);
    }
    run_threads(reduce_on_own_communicator);
    for (int i = 0; i < THREADS; i++) {
        MPI_Comm_free(&threads[i].comm);
    }
}

static void *put_own_slots(void *argument)
{
    int first = ((thread_t *)argument)->index * ROUNDS;
    int64_t values[ROUNDS];

    for (int round = 0; round < ROUNDS; round++) {
        values[round] = 1000 * rank + first + round;
        MPI_Put(&values[round], 1, MPI_INT64_T, right, first + round, 1, MPI_INT64_T, window);
        /* Open MPI 5 can crash if one thread flushes while another first uses the window. */
        if (round == 0) {
            pthread_barrier_wait(&together);
        }
        MPI_Win_flush(right, window);
    }
    /* Likewise while another ends. */
    pthread_barrier_wait(&together);
    return NULL;
}

static void one_window_for_all_threads(void)
{
    static int64_t slots[THREADS * ROUNDS];

    MPI_Win_create(slots, sizeof(slots), sizeof(slots[0]), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    run_threads(put_own_slots);
    MPI_Win_unlock_all(window);
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
    for (int i = 0; i < THREADS * ROUNDS; i++) {
        EXPECT_EQ(slots[i], 1000 * left + i);
    }
}

const client_case_t thread_cases[] = {
    {"a tag for each thread", a_tag_for_each_thread},
    {"each message goes to one thread", each_message_goes_to_one_thread},
    {"concurrent collectives", concurrent_collectives},
    {"one window for all threads", one_window_for_all_threads},
    {NULL, NULL},
};

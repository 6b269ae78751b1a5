/* One-sided cases, on a window over the program's memory and on one that MPI allocates. */
#include "mpi_cases.h"

#include <stdlib.h>
#include <string.h>

enum {
    ROUNDS = 10,
    VALUES = 5000
};

typedef struct {
    int64_t counter, tickets, owner, guarded;
    int32_t narrow[2];
    int64_t values[VALUES];
    uint8_t bytes[CLIENT_MAX_SIZE + 8];
} region_t;

#define AT(field) offsetof(region_t, field)

static MPI_Win window;
static region_t *region;

/* Brackets direct access to our own region, after all ranks are done with it. */
static void own_begin(void)
{
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
}

static void own_end(void)
{
    MPI_Win_unlock(rank, window);
    MPI_Barrier(WORLD);
}

static void clear_region(void)
{
    own_begin();
    memset(region, 0, AT(bytes));
    client_erase(region->bytes, CLIENT_MAX_SIZE);
    own_end();
}

static void put_and_get_between_fences(void)
{
    for (size_t i = 0; i < COUNT_OF(client_sizes); i++) {
        size_t size = client_sizes[i];
        void *out = client_payload(size, rank + i), *in = client_blank(size);

        MPI_Win_fence(0, window);
        MPI_Put(out, size, MPI_BYTE, right, AT(bytes), size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        EXPECT_PAYLOAD(region->bytes, size, left + i);
        MPI_Get(in, size, MPI_BYTE, right, AT(bytes), size, MPI_BYTE, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        EXPECT_PAYLOAD(in, size, rank + i);
        free(out);
        free(in);
    }
}

static void strided_put_in_a_posted_epoch(void)
{
    int64_t out[VALUES / 50];
    MPI_Group world, origin, target;
    MPI_Datatype spread;

    for (size_t i = 0; i < COUNT_OF(out); i++) {
        out[i] = 1000 * rank + i + 1;
    }
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &left, &origin);
    MPI_Group_incl(world, 1, &right, &target);
    MPI_Type_vector(COUNT_OF(out), 1, 50, MPI_INT64_T, &spread);
    MPI_Type_commit(&spread);

    MPI_Win_post(origin, 0, window);
    MPI_Win_start(target, 0, window);
    MPI_Put(out, COUNT_OF(out), MPI_INT64_T, right, AT(values), 1, spread, window);
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    for (int i = 0; i < VALUES; i++) {
        EXPECT_EQ(region->values[i], i % 50 == 0 ? 1000 * left + i / 50 + 1 : 0);
    }

    MPI_Type_free(&spread);
    MPI_Group_free(&target);
    MPI_Group_free(&origin);
    MPI_Group_free(&world);
}

static void requests_complete(void)
{
    enum {
        SIZE = 70000
    };
    void *out = client_payload(SIZE, rank), *in = client_blank(SIZE);
    MPI_Request request;
    int done;

    MPI_Win_lock_all(0, window);
    MPI_Rput(out, SIZE, MPI_BYTE, right, AT(bytes), SIZE, MPI_BYTE, window, &request);
    do {
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    } while (!done);
    client_erase(out, SIZE);
    MPI_Win_flush(right, window);
    MPI_Rget(in, SIZE, MPI_BYTE, right, AT(bytes), SIZE, MPI_BYTE, window, &request);
    do {
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    } while (!done);
    EXPECT_PAYLOAD(in, SIZE, rank);
    MPI_Win_unlock_all(window);
    free(out);
    free(in);
}

static void locks_exclude(void)
{
    int64_t value;

    for (int round = 0; round < ROUNDS; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&value, 1, MPI_INT64_T, 0, AT(guarded), 1, MPI_INT64_T, window);
        MPI_Win_flush(0, window);
        value++;
        MPI_Put(&value, 1, MPI_INT64_T, 0, AT(guarded), 1, MPI_INT64_T, window);
        MPI_Win_unlock(0, window);
    }
    own_begin();
    EXPECT_EQ(region->guarded, rank == 0 ? ranks * ROUNDS : 0);
    own_end();
}

/* All ranks update rank 0, itself included. */
static void atomics_lose_nothing(void)
{
    const int64_t one = 1, nobody = 0, me = rank + 1, total = ranks * ROUNDS;
    const int32_t narrow_one = 1;
    int64_t ticket, owner, mine[2] = {0, 0}, all[2];
    int32_t narrow_ticket;

    MPI_Win_lock_all(0, window);
    MPI_Compare_and_swap(&me, &nobody, &owner, MPI_INT64_T, 0, AT(owner), window);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Accumulate(&one, 1, MPI_INT64_T, 0, AT(counter), 1, MPI_INT64_T, MPI_SUM, window);
        MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, AT(tickets), MPI_SUM, window);
        MPI_Fetch_and_op(&narrow_one, &narrow_ticket, MPI_INT32_T, 0, AT(narrow), MPI_SUM, window);
        MPI_Win_flush(0, window);
        mine[0] += ticket + narrow_ticket;
    }
    MPI_Win_unlock_all(window);

    mine[1] = owner == nobody ? me : 0;
    MPI_Allreduce(mine, all, 2, MPI_INT64_T, MPI_SUM, WORLD);
    EXPECT_EQ(all[0], total * (total - 1)); /* each ticket of both series was drawn once */
    own_begin();
    EXPECT_EQ(region->counter, rank == 0 ? total : 0);
    EXPECT_EQ(region->owner, rank == 0 ? all[1] : 0);
    EXPECT_EQ(region->narrow[1], 0);
    own_end();
}

static void accumulated_arrays(void)
{
    static int64_t out[VALUES];

    for (int i = 0; i < VALUES; i++) {
        out[i] = i + rank;
    }
    MPI_Win_fence(0, window);
    for (int target = 0; target < ranks; target++) {
        MPI_Accumulate(out, VALUES, MPI_INT64_T, target, AT(values), VALUES, MPI_INT64_T, MPI_SUM,
                       window);
    }
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    for (int i = 0; i < VALUES; i++) {
        EXPECT_EQ(region->values[i], i * ranks + ranks * (ranks - 1) / 2);
    }
}

/* Open MPI 4 issues a get and then a put with no fence between them. */
static void replacing_returns_the_old_values(void)
{
    static int64_t out[VALUES], old[VALUES];

    MPI_Win_lock(MPI_LOCK_SHARED, right, 0, window);
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < VALUES; i++) {
            out[i] = (round + 1) * i;
        }
        MPI_Get_accumulate(out, VALUES, MPI_INT64_T, old, VALUES, MPI_INT64_T, right, AT(values),
                           VALUES, MPI_INT64_T, MPI_REPLACE, window);
        MPI_Win_flush(right, window);
        for (int i = 0; i < VALUES; i++) {
            EXPECT_EQ(old[i], round * i);
        }
    }
    MPI_Win_unlock(right, window);
}

static void exercise_window(void)
{
    static const client_case_t cases[] = {
        {"put and get between fences", put_and_get_between_fences},
        {"a strided put in a posted epoch", strided_put_in_a_posted_epoch},
        {"requests complete", requests_complete},
        {"locks exclude", locks_exclude},
        {"atomics lose nothing", atomics_lose_nothing},
        {"accumulated arrays", accumulated_arrays},
        {"replacing returns the old values", replacing_returns_the_old_values},
        {NULL, NULL},
    };

    clear_region();
    client_run(cases, clear_region);
    MPI_Win_free(&window);
}

static void created_window(void)
{
    region = client_blank(sizeof(*region));
    MPI_Win_create(region, sizeof(*region), 1, MPI_INFO_NULL, WORLD, &window);
    exercise_window();
    free(region);
}

static void allocated_window(void)
{
    MPI_Win_allocate(sizeof(*region), 1, MPI_INFO_NULL, WORLD, &region, &window);
    exercise_window();
}

/* Only rank 0 offers any memory. */
static void empty_windows(void)
{
    int64_t word = 42, seen = 0;

    MPI_Win_create(&word, rank == 0 ? sizeof(word) : 0, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Get(&seen, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    EXPECT_EQ(seen, 42);
    MPI_Win_free(&window);
}

/* Open MPI 4's dynamic windows crash on any UCX. */
#if !defined(OMPI_MAJOR_VERSION) || OMPI_MAJOR_VERSION >= 5
#define HAVE_DYNAMIC_WINDOWS

static void dynamic_window(void)
{
    enum {
        SIZE = 100000
    };
    void *out = client_payload(SIZE, rank), *in = client_blank(SIZE);
    MPI_Aint mine, theirs;

    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, in, SIZE + 1);
    MPI_Get_address(in, &mine);
    MPI_Sendrecv(&mine, 1, MPI_AINT, left, 0, &theirs, 1, MPI_AINT, right, 0, WORLD,
                 MPI_STATUS_IGNORE);
    MPI_Win_fence(0, window);
    MPI_Put(out, SIZE, MPI_BYTE, right, theirs, SIZE, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    EXPECT_PAYLOAD(in, SIZE, left);
    MPI_Win_detach(window, in);
    MPI_Win_free(&window);
    free(out);
    free(in);
}
#endif

const client_case_t rma_cases[] = {
    {"a created window", created_window},
    {"an allocated window", allocated_window},
    {"empty windows", empty_windows},
#ifdef HAVE_DYNAMIC_WINDOWS
    {"a dynamic window", dynamic_window},
#endif
    {NULL, NULL},
};

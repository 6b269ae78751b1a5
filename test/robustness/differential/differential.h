/*
 * A seed stands for a random program of 2 to 8 processes, which must give the same results on
 * Laneway as on UCX 1.22. The generator (generate.h) writes the program, rank.c runs one process's
 * part of it, and main.c prints what each operation gave. The script `seeds` compares the two
 * transcripts.
 *
 * The program lies in memory that all ranks share at one address, outside the library. There they
 * leave their results, and see how far the others have come.
 */
#ifndef TEST_DIFFERENTIAL_H
#define TEST_DIFFERENTIAL_H

#include "../../chaos/dice.h"
#include "../../clients/client.h"

#include <stdbool.h>
#include <ucp/api/ucp.h>

#define REQUIRE(condition, ...) ((condition) ? (void)0 : client_fail(__VA_ARGS__))

enum {
    MAX_RANKS = 8,
    MAX_OPS = 1 << 18,      /* of one rank */
    PATTERN_SIZE = 8 << 20, /* every payload is a slice of the pattern */
    HEAP_SIZE = 2 << 20,
    WINDOWS = 2, /* one in the program's memory, and one that the library allocates */
    BLOB_SIZE = 2048
};

typedef enum {
    BED_SHM,
    BED_TCP,
    BED_MLX5 /* Laneway runs on the model, and UCX on shared memory */
} bed_t;

/* What each rank maps for its peers. */
typedef struct {
    uint32_t neighbour; /* only the owner writes it, with plain stores */
    uint32_t counter32; /* every peer adds to the counters */
    uint64_t counter64;
    uint64_t flags[MAX_RANKS];
    uint8_t heap[HEAP_SIZE]; /* an equal slice for each peer */
} window_t;

typedef enum {
    /* These start a request, which a later OP_WAIT finishes. */
    OP_TAG_SEND, /* with a partner, it sends that get's buffer */
    OP_SYNC_SEND,
    OP_TAG_RECV, /* with a partner, it receives the message that this probe has removed */
    OP_AM_SEND,
    OP_AM_RECV, /* blocks until the partner has arrived, and then fetches its data */
    OP_STREAM_SEND,
    OP_STREAM_RECV,
    OP_PUT,
    OP_GET,
    OP_ATOMIC,
    OP_FETCH,
    OP_FLUSH,
    OP_WORKER_FLUSH,
    OP_CLOSE,

    /* These are over when the next operation begins. */
    OP_WAIT,   /* for the partner */
    OP_CANCEL, /* the partner */
    OP_PROBE,  /* until there is a message */
    OP_PROBE_REMOVE,
    OP_FENCE,
    OP_CONNECT,
    OP_ACCEPT,  /* the peer's end of OP_CONNECT */
    OP_POLL,    /* until the peer's flag in our window holds `value` */
    OP_READ,    /* our own window */
    OP_FOLLOW,  /* calls progress until the peer has done `value` operations */
    OP_COMPUTE, /* the same, but with no call to the library */
    OP_PAUSE,   /* for `value` milliseconds */
    OP_DESTROY, /* the worker and the context */
    OP_EXIT
} op_kind_t;

typedef struct op {
    op_kind_t kind;
    int rank, peer;
    struct op *partner;
    size_t size, source; /* the payload is at `source` in the pattern */
    ucp_tag_t tag, mask;
    unsigned window;
    size_t offset; /* in the window */
    ucp_atomic_op_t opcode;
    uint64_t value;
    ucs_status_t expected;
    bool is_iov;
    bool is_fast;     /* it has UCP_OP_ATTR_FLAG_FAST_CMPL, as MPI_Send gives it */
    bool is_buffered; /* UCX sends it eagerly, so it completes though nobody receives it */
    bool is_constant; /* it sends the pattern itself, not a copy that is spoilt afterwards */
    bool is_pooled;   /* it may swap results with another such operation of the rank */
    bool is_racy;     /* neither its status nor its data is determined */

    /* The rest is written while the program runs. */
    uint64_t result;
    ucs_status_t status;
    void *request, *message;
    uint8_t *buffer, *own_request;
    ucp_dt_iov_t iov[3];
    struct {
        bool has_happened;
        uint64_t attributes;
        void *data;
        size_t length;
    } arrival; /* of an active message, which its receiver writes */
} op_t;

typedef struct {
    _Atomic bool is_ready;     /* the address and the keys are there */
    _Atomic unsigned position; /* how many operations are done */
    _Atomic unsigned events;   /* what its progress calls have returned, in all */
    char address[BLOB_SIZE], keys[WINDOWS][BLOB_SIZE];
    struct sockaddr_storage socket_address;
    window_t *windows[WINDOWS];
    unsigned count;
    op_t ops[MAX_OPS];
} process_t;

typedef struct {
    bed_t bed;
    int ranks;
    bool sleeps;         /* ranks wait on their workers' descriptors */
    bool handles_errors; /* endpoints have UCP_ERR_HANDLING_MODE_PEER */
    bool has_listeners;  /* they are made from socket addresses, not from the workers' */
    process_t processes[MAX_RANKS];
} program_t;

/* main.c */
extern program_t *program;
extern uint8_t pattern[PATTERN_SIZE];

uint64_t hash(uint64_t start, const void *bytes, size_t length);

/* generate.c */
void generate(unsigned seed, bed_t bed);

/* rank.c */
__attribute__((noreturn)) void rank_run(void);

#endif

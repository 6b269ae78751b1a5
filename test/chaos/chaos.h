/*
 * Four processes mix every operation while peers die and links break. A seed fixes the bed, the
 * faults and each process's dice, but not the timing. In every fourth seed, many buffers and
 * windows are in the memory of the software CUDA driver.
 *
 * A run has a few rounds. In each, every pair connects anew, works, meets one fault, and closes.
 * The processes share a ledger outside the library: a sender writes down each message before it
 * goes, and whoever causes a fault first marks the pairs that it may harm. Any other pair must see
 * no error at all. A harmed one may fail, but must not hang, nor report what is not true.
 */
#ifndef TEST_CHAOS_H
#define TEST_CHAOS_H

#include "../clients/client.h"
#include "../cuda/buffers.h"
#include "dice.h"

#include <stdbool.h>
#include <sys/types.h>
#include <ucp/api/ucpx.h>

enum {
    RANKS = 4,
    ROUNDS = 3,
    STEPS = 100,            /* of each rank in a round */
    MAX_OPS = 16384,        /* of each rank */
    MAX_LETTERS = 1024,     /* from one rank to another */
    MAX_WRITES = 2 * STEPS, /* on one link */
    MAX_ADDS = 2048,        /* to one counter */
    MAX_SIZE = 600000,      /* of an operation */
    PATTERN_SIZE = 4 << 20, /* every payload is a slice of the pattern, which holds no 0 */
    HEAP_SIZE = 4 << 20,    /* for one rank's puts to another */
    BLOB_SIZE = 2048
};

typedef enum {
    BED_SHM,
    BED_TCP,
    BED_TCP_RAILS,
    BED_MLX5,
    BED_MLX5_RAILS,
    BED_VERBS,
    BED_VERBS_RAILS,
    BED_COUNT
} bed_t;

typedef enum {
    FAULT_NONE,
    FAULT_KILL,
    FAULT_FORCED_CLOSE,
    FAULT_RESET,   /* of a rank's tcp connections on one link */
    FAULT_SILENCE, /* one link drops everything: on tcp for all ranks, on the model for one */
    FAULT_ISOLATE, /* a rank loses every link */
    FAULT_WQE,
    FAULT_PORT,
    FAULT_DEVICE,
    FAULT_COUNT
} fault_kind_t;

typedef struct {
    fault_kind_t kind;
    int rank, rail;
    int step;     /* from STEPS on, the rank only takes what comes */
    bool is_warm; /* every pair has talked before the round's work begins */
} fault_t;

typedef struct {
    unsigned seed;
    bed_t bed;
    bool has_two_rails, has_failover, has_nic_atomics, is_tight, sleeps, has_gpu;
    char settings[512]; /* NAME=VALUE, with a space behind each */
    fault_t faults[ROUNDS];
} plan_t;

/* A tagged or active message. Its sender writes the first two lines, and its receiver the last. */
typedef struct {
    uint32_t round, length, class;
    bool is_active, has_header, is_sent, is_withdrawn;
    struct op *taker;
} letter_t;

/* One rank's end of a round's connection, as its peer may know it. */
typedef struct {
    _Atomic bool is_harmed, has_suffered, is_broken;
    _Atomic size_t streamed;
} end_t;

/* A word that every peer adds 1 to. */
typedef struct {
    _Atomic uint32_t issued, confirmed;
    _Atomic bool was_fetched[MAX_ADDS];
} tally_t;

/* What a rank maps for its peers. */
typedef struct {
    uint64_t counters[2]; /* of 32 and of 64 bits */
    uint8_t readable[MAX_SIZE];
    uint8_t heaps[RANKS][HEAP_SIZE];
} window_t;

typedef struct {
    _Atomic bool has_failed;
    _Atomic bool is_doomed[RANKS], is_dead[RANKS];
    _Atomic unsigned barriers[RANKS], completions, errors, faults;
    end_t ends[ROUNDS][RANKS][RANKS];
    _Atomic unsigned letter_counts[RANKS][RANKS];
    letter_t letters[RANKS][RANKS][MAX_LETTERS]; /* by sender, then receiver */
    tally_t tallies[RANKS][2];
    struct {
        char address[BLOB_SIZE], key[BLOB_SIZE];
        uint64_t window;
        struct gpu_export gpu_window; /* its size is 0 if the window is in host memory */
        pid_t pid;
    } cards[RANKS];
    _Alignas(4096) window_t windows[RANKS]; /* unless the library allocates one */
} ledger_t;

/* Bytes that a put or an atomic leaves in a place that nothing else writes. */
typedef struct {
    size_t offset, length;
    const uint8_t *bytes;
    size_t flag; /* the offset of a word that becomes 1 behind them, or 0 */
    bool is_strong, is_fenced, is_atomic, was_seen;
} write_t;

/* Our end of a round's connection. */
typedef struct {
    int round, peer;
    end_t *own, *theirs;
    ucp_ep_h ep; /* NULL once it is closed */
    bool exists, has_heard, has_said_last, has_heard_last, handler_ran;
    unsigned next_active;
    size_t stream_read;
    unsigned stream_receives;

    ucp_rkey_h key;
    struct gpu_buffer view; /* of the peer's window, past the library */
    write_t writes[MAX_WRITES];
    unsigned write_count, landed, adds[2], confirmed_adds[2];
    bool flush_has_failed;
} link_t;

/* What a flush vouches for. */
typedef struct {
    bool is_covered;
    unsigned writes, adds[2];
} cover_t;

/* One call that may give a request. Ops and their buffers are never used twice. */
typedef struct op {
    const char *name;
    link_t *link;                   /* NULL while it is not known, and for a worker's flush */
    void (*on_done)(struct op *op); /* may set the link, and may excuse the status */
    void *request;
    ucp_request_param_t param;
    ucs_status_t status;
    bool is_done, is_excused, may_cancel, is_cancelled, is_tag_receive;
    unsigned cancel_time, done_time;

    uint8_t *buffer; /* all 0 outside the first `used` bytes, and there too once it is done */
    size_t size, used;
    struct gpu_buffer on_gpu; /* if it has an address, the library gets this copy of the buffer */
    ucp_dt_iov_t iov[4];
    int open_states; /* of a generic datatype */
    const uint8_t *expected;
    letter_t *letter;
    ucp_tag_t tag, mask;
    ucp_tag_recv_info_t info;
    bool follows_put; /* which may have been lost */
    int round;
    cover_t covers[RANKS];
} op_t;

/* main.c */
extern plan_t plan;
extern ledger_t *ledger;
extern uint8_t pattern[PATTERN_SIZE];
extern int bells[RANKS]; /* an eventfd for each rank, which says that the ledger has news */
extern int patience_s;

void ring_bells(void);

/* plan.c */
extern const char *const bed_names[BED_COUNT];
void plan_make(unsigned seed);
void plan_describe(char *text, size_t size);
void plan_apply(void);

/* faults.c */
bool fault_strike(const fault_t *fault);
void fault_disarm(const fault_t *fault);
void fault_mend(const fault_t *fault);

/* rank.c */
extern ucp_context_h context;
extern ucp_worker_h worker;
extern int this_round;
extern link_t links[ROUNDS][RANKS];

void rank_run(void);
void rank_on_callback(void);
void link_close(link_t *link, bool by_force);

/* op.c */
extern op_t ops[MAX_OPS];
extern unsigned op_count, op_clock;

__attribute__((noreturn, format(printf, 1, 2))) void fail(const char *format, ...);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))

size_t roll_size(void);
void *take_zeros(size_t size);
void require_bytes(const char *what, const uint8_t *got, const uint8_t *expected, size_t length);

/* With a buffer of this size, which holds `bytes` unless that is NULL. */
op_t *op_new(const char *name, link_t *link, size_t size, const uint8_t *bytes);

/* Gives the buffer's address, or in a GPU seed often that of a copy in CUDA memory. */
uint8_t *op_place(op_t *op);

/* Gives the buffer as a call takes it: plain, or now and then as an IOV or a generic datatype. */
void *op_data(op_t *op, size_t *count);

void op_start(op_t *op, ucs_status_ptr_t result);
void op_complete(op_t *op, ucs_status_t status);
void op_cancel(op_t *op);
void ops_require_buffers_untouched(void);

/* messages.c */
void messages_init(void);
void messages_send_tagged(link_t *link);
void messages_send_active(link_t *link);
void messages_send_stream(link_t *link);
void messages_send_last(link_t *link);
void messages_receive_tagged(link_t *link);
void messages_probe(link_t *link);
void messages_receive_stream(link_t *link);
void messages_fetch_active(link_t *link);
void messages_serve(void);
bool messages_are_all_here(const link_t *link);
void messages_require_order(void);

/* memory.c */
void memory_init(void);
void memory_open(link_t *link);
void memory_put(link_t *link);
void memory_get(link_t *link);
void memory_atomic(link_t *link);
void memory_flush(link_t *link);
void memory_vouch(op_t *op);
void memory_watch(link_t *link);
void memory_cleanup(void);

#endif

/*
 * Chooses the rendezvous protocol for one peer on this host by timing its large messages, since the
 * fastest protocol changes as the two processes move among the cores. It is pure code.
 *
 * The receiver chooses, and times only from the match, so a late receive does not count. A sample
 * is one busy period, from a start with no transfer in flight to the end of the last transfer, so
 * the messages of a stream are not charged for waiting on each other. A protocol's cost is the
 * median of three samples. After each such measurement, some messages go untimed.
 *
 * Now and then a rival protocol gets a trial: it is warmed up and sampled. Its next trial waits
 * until transfers have taken many times as long as this one lost. A rival that wins takes over at
 * once.
 */
#pragma once

#include <ucp/model/model.h>

BEGIN_C_DECLS

/* Sizes fall into classes that double from here. */
#define UCP_ADAPT_MIN_SIZE (8 * 1024UL)
#define UCP_ADAPT_CLASSES  12
#define UCP_ADAPT_SAMPLES  3

typedef struct {
    float cost;   /* ns for each unit of weight */
    float weight; /* the bytes of a period, plus a constant for each message */
} ucp_adapt_sample_t;

/* A protocol that is not the best. */
typedef struct {
    float wait_ns; /* the time that transfers must take before its next trial */
    float lost_to; /* the cost of the best protocol at its last trial */
} ucp_adapt_rival_t;

typedef struct {
    ucp_proto_t best : 8;
    ucp_proto_t current : 8; /* differs from `best` during a trial */
    uint8_t sample_count;
    ucp_adapt_sample_t samples[UCP_ADAPT_SAMPLES];
    float cost;       /* of the best protocol; 0 until it is measured */
    float weight;     /* of all messages since the last measurement or trial */
    float loss_ns;    /* the time that the trial has lost, in all samples but its worst */
    float stall_ns;   /* the time that its worst sample has lost */
    float least;      /* the cost of its best sample */
    float cold_bytes; /* that the current protocol must still move to warm the caches */
    ucp_adapt_rival_t rivals[3];
} ucp_adapt_class_t;

/* In nanoseconds. It is read where a timed period begins or ends, and after its shared copies. */
typedef uint64_t (*ucp_adapt_clock_t)(void);

typedef struct ucp_adapt {
    ucp_adapt_clock_t clock;
    ucp_adapt_class_t classes[UCP_ADAPT_CLASSES];
    uint8_t helped;    /* a bit for each of the latest shared copies: the sender took a part */
    float fresh_bytes; /* to be sent before the shm ring has all its pages */
    float hop_ns;      /* the time of a control message, by the model */

    /* The busy period. */
    ucp_adapt_class_t *timed; /* NULL if this period is not timed */
    uint32_t in_flight;
    uint32_t ended;
    double weight;
    uint64_t began_ns;
    uint64_t shared_ns; /* when our part of its latest shared copy ended, or 0 */
} ucp_adapt_t;

/* Starts from the model's choices. */
void ucp_adapt_init(ucp_adapt_t *adapt, const ucp_model_t *model, ucp_adapt_clock_t clock);

/* Starts a transfer of at least UCP_ADAPT_MIN_SIZE. Returns RNDV_MESSAGE, RNDV_GET or RNDV_BOTH. */
ucp_proto_t ucp_adapt_begin(ucp_adapt_t *adapt, size_t size);

/* Notes that our part of a shared copy is done, and whether the sender copied any of it. */
void ucp_adapt_note_share(ucp_adapt_t *adapt, bool was_helped);
void ucp_adapt_end(ucp_adapt_t *adapt, size_t size);

/* The seconds from the arrival of an RTS until its answer can go, or 0 if not measured. */
double ucp_adapt_time(const ucp_adapt_t *adapt, size_t size);

END_C_DECLS

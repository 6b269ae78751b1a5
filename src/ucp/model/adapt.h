/*
 * Corrects the estimates from the large messages that one peer on this host really sends, since
 * which copy is fastest changes as the two processes move among the cores. It is pure code.
 *
 * The receiver of a rendezvous chooses, and times only from the match, so a late receive counts
 * for nothing. A sample is a busy period: from a start with none under way to the end of the last,
 * over the bytes of all. So the messages of a stream are not charged for waiting on each other.
 * The median of three samples is the cost of a way, and a rest without a clock follows it.
 *
 * Now and then another way is warmed up and sampled, and what that trial loses is earned back many
 * times over before its next. A way that wins takes over at once, and the loser gets an early
 * trial.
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
    float weight; /* the bytes of a period, and some for each of its messages */
} ucp_adapt_sample_t;

/* A way while it is not the best. */
typedef struct {
    float wait_ns; /* of transfers, before its next trial */
    float lost_to; /* the cost of the best at its last one */
} ucp_adapt_rival_t;

typedef struct {
    ucp_proto_t best : 8;
    ucp_proto_t current : 8; /* another one during a trial */
    uint8_t sample_count;
    ucp_adapt_sample_t samples[UCP_ADAPT_SAMPLES];
    float cost;              /* of the best; 0 until it is measured */
    float weight;            /* of all messages since that was, or since a trial ended */
    float loss_ns, stall_ns; /* of the trial so far: by all samples but the worst, and by that */
    float least;             /* the cost of its best sample */
    float cold_bytes;        /* that the current way needs to warm the caches */
    ucp_adapt_rival_t rivals[3];
} ucp_adapt_class_t;

/* In nanoseconds. It is read where a timed period begins or ends, and after its shared copies. */
typedef uint64_t (*ucp_adapt_clock_t)(void);

typedef struct ucp_adapt {
    ucp_adapt_clock_t clock;
    ucp_adapt_class_t classes[UCP_ADAPT_CLASSES];
    uint8_t helped;    /* a bit for each of the latest shared copies: the sender took a part */
    float fresh_bytes; /* that samples must yet send before the ring has all its pages */
    float hop_ns;      /* of an announcement, by the model */

    /* The busy period. */
    ucp_adapt_class_t *timed; /* NULL if that class rests, or if classes mix */
    uint32_t under_way;
    uint32_t ended;
    double weight;
    uint64_t began_ns;
    uint64_t shared_ns; /* when our part of its latest shared copy ended, or 0 */
} ucp_adapt_t;

/* Starts from the model's choices. */
void ucp_adapt_init(ucp_adapt_t *adapt, const ucp_model_t *model, ucp_adapt_clock_t clock);

/* Sizes are from UCP_ADAPT_MIN_SIZE. */

/* Returns UCP_PROTO_RNDV_MESSAGE, _GET or _BOTH. */
ucp_proto_t ucp_adapt_begin(ucp_adapt_t *adapt, size_t size);
void ucp_adapt_note_share(ucp_adapt_t *adapt, bool was_helped);
void ucp_adapt_end(ucp_adapt_t *adapt, size_t size);

/* The seconds from an announcement's arrival until an answer can go, or 0 if not measured. */
double ucp_adapt_time(const ucp_adapt_t *adapt, size_t size);

END_C_DECLS

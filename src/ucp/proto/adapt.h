/*
 * Corrects the estimates from the large messages that one peer on this host really sends, since
 * which copy is fastest changes as the two processes move among the cores. It is pure code.
 *
 * The receiver of a rendezvous chooses, and times only from the match, so a late receive counts
 * for nothing. A sample is a busy period: from a start with none under way to the end of the last,
 * over the bytes of all. So the messages of a stream are not charged for waiting on each other.
 * The median of three samples is the cost of a way. Now and then another way is warmed up and
 * sampled, and what that trial loses is earned back many times over before the next.
 */
#ifndef UCP_ADAPT_H
#define UCP_ADAPT_H

#include <ucp/proto/model.h>

BEGIN_C_DECLS

/* Sizes fall into classes that double from here. */
#define UCP_ADAPT_MIN_SIZE (32 * 1024UL)
#define UCP_ADAPT_CLASSES  10
#define UCP_ADAPT_SAMPLES  3

typedef struct {
    ucp_proto_t best : 8;
    ucp_proto_t current : 8; /* another one during a trial */
    ucp_proto_t last_tried : 8;
    uint8_t sample_count;
    float samples[UCP_ADAPT_SAMPLES]; /* ns for each unit of weight */
    float cost;                       /* of the best, in the same unit; 0 until it is measured */
    float loss_ns, tried_weight;      /* of the trial so far */
    float wait_ns;                    /* of transfers, before the next trial */
} ucp_adapt_class_t;

typedef struct ucp_adapt {
    ucp_adapt_class_t classes[UCP_ADAPT_CLASSES];
    uint8_t helped; /* a bit for each of the latest shared copies: the sender took a part */

    /* The busy period. */
    ucp_adapt_class_t *timed; /* NULL if it mixes classes or ways */
    uint32_t under_way;
    uint32_t ended;
    double weight;
    uint64_t began_ns;
    uint64_t shared_ns; /* when our part of its latest shared copy ended, or 0 */
} ucp_adapt_t;

/* Starts from the model's choices. */
void ucp_adapt_init(ucp_adapt_t *adapt, const ucp_model_t *model);

/* Returns UCP_PROTO_RNDV_MESSAGE, _GET or _BOTH, for a size from UCP_ADAPT_MIN_SIZE. */
ucp_proto_t ucp_adapt_begin(ucp_adapt_t *adapt, size_t size, uint64_t now_ns);
void ucp_adapt_note_share(ucp_adapt_t *adapt, bool was_helped, uint64_t now_ns);
void ucp_adapt_end(ucp_adapt_t *adapt, size_t size, uint64_t now_ns);

/* The seconds from the match until the data is in place, or 0 if that has not been measured. */
double ucp_adapt_time(const ucp_adapt_t *adapt, size_t size);

END_C_DECLS

#endif

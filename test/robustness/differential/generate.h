/*
 * The generator writes a seed's program, one step after another. A step appends operations to a few
 * ranks. generate.c picks the steps, steps_*.c define them, and ledger.c keeps track of what the
 * operations so far have left outstanding.
 *
 * The program cannot deadlock, because a rank only ever waits for what earlier steps have started,
 * and calls progress meanwhile. Its results do not depend on timing, because a receive can match
 * only one sender's messages, whose order is fixed, and each peer has its own slice of a window, in
 * which conflicting accesses are fenced. Steps that break these rules say why they may.
 */
#ifndef TEST_DIFFERENTIAL_GENERATE_H
#define TEST_DIFFERENTIAL_GENERATE_H

#include "differential.h"

/* A tag's low bits are a label, which masks may ignore. Its high bits name a channel. */
#define LABEL_BITS 6
#define LABELS     (1U << LABEL_BITS)
#define EXACT      (~(ucp_tag_t)0)

typedef struct {
    op_t **items;
    unsigned count;
} list_t;

/* One direction of a connection. */
typedef struct {
    int from, to;
    ucp_tag_t channel;   /* 0 while it is not connected */
    list_t unexpected;   /* tagged sends that no receive has matched */
    list_t posted;       /* receives that no send has matched */
    list_t unfetched;    /* active messages, and probes that hold a message */
    size_t streamed;     /* bytes that no receive has asked for */
    list_t unordered;    /* one-sided operations since the last fence or flush */
    unsigned read_until; /* the target reads our slice until it has done this many operations */
} link_t;

/* ledger.c */

extern link_t links[MAX_RANKS][MAX_RANKS];
extern list_t waitable[MAX_RANKS];      /* requests that will complete with no further step */
extern int live[MAX_RANKS], live_count; /* the ranks that have not left */
/* The program's budgets for unexpected messages and for pauses. */
extern size_t flood_bytes, flood_bytes_left;
extern unsigned pause_ms_left;

void push(list_t *list, op_t *op);
op_t *take(list_t *list, unsigned index);
op_t *take_any(list_t *list);
bool one_in(unsigned count);
/* Every order of magnitude is as likely as any other, and powers of two are often near. */
size_t roll_size(size_t limit);
ucp_tag_t new_channel(void);
/* Appends an operation to the program of rank `who`. */
op_t *emit(op_kind_t kind, int who, int peer, size_t size);
void wait_now(op_t *op);
/* Leaves the wait to a later step, or to wait_all(). */
void wait_sometime(op_t *op);
void wait_all(int who);
/* The rank calls progress until the peer has done all its operations so far. */
void follow(int who, int peer);
link_t *reverse(const link_t *link);
/* Returns the link, and connects the two ranks first if need be. */
link_t *connected(int from, int to);
op_t *emit_send(op_kind_t kind, const link_t *link, size_t size, bool is_fast);
op_t *emit_any_send(op_kind_t kind, const link_t *link);
op_t *emit_receive(op_kind_t kind, const link_t *link, ucp_tag_t tag, ucp_tag_t mask);
/* Records a match, and chooses the size of the receive, which is now and then too small. */
void pair(op_t *send, op_t *receive);
/* Matches a tagged send, or queues it as unexpected. The caller must wait for a buffered send. */
void deliver(link_t *link, op_t *send, ucp_tag_t tag);
/* Like deliver(), but also arranges the wait for a buffered send. */
void send_and_forget(link_t *link, op_t *send, ucp_tag_t tag);
/* Returns the oldest unexpected send that a receive or probe matches, and may remove it. */
op_t *find(link_t *link, const op_t *receive, bool removes);
/* Emits a tagged receive, and matches it or queues it as posted. */
void post(link_t *link, ucp_tag_t tag, ucp_tag_t mask);
/* Emits a message that is received at once, ahead of any unexpected ones. */
void notify(link_t *link);

/* steps_message.c */

void step_send(link_t *link);
void step_receive(link_t *link);
void step_probe(link_t *link);
void step_active(link_t *link);
void step_fetch(link_t *link);
void step_stream_send(link_t *link);
void step_stream_receive(link_t *link);
void step_gather(link_t *link);
void step_flood(link_t *link);
void step_drain(link_t *link);

/* steps_rma.c */

void step_order(link_t *link);
void step_transfer(link_t *link);
void step_atomic(link_t *link);
void step_count(link_t *link);
void step_publish(link_t *link);
void step_forward(link_t *link);
void flush(link_t *link);
/* Emits a put or a get. Half of them begin among the words that atomics use. */
op_t *emit_transfer(op_kind_t kind, link_t *link);
void read_windows(int who, size_t offset, size_t size);

/* steps_process.c */

void step_wait(link_t *link);
void step_pause(link_t *link);
void step_busy(link_t *link);
void step_close(link_t *link);
void step_leave(link_t *link);
/*
 * A rank sends its last messages, perhaps to peers that are busy, and exits: after closing its
 * endpoints, after destroying its worker with them open, or after a flush alone.
 */
void leave(int who);

#endif

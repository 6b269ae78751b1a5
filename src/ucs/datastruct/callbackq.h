/*
 * The callbacks that one progress call runs.
 *
 * A queue has one owner at a time, who alone may dispatch, add and remove; a callback runs as the
 * owner, so it may add and remove too. The _safe and _oneshot calls are for any thread. If the
 * queue changes during a dispatch, that dispatch may call a callback twice, or skip it once.
 */
#ifndef UCS_DATASTRUCT_CALLBACKQ_H
#define UCS_DATASTRUCT_CALLBACKQ_H

#include <ucs/datastruct/list.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

#define UCS_CALLBACKQ_FAST_COUNT 7
#define UCS_CALLBACKQ_ID_NULL    (-1)

/* Returns how much work it did. */
typedef unsigned (*ucs_callback_t)(void *arg);

typedef struct ucs_callbackq_elem {
    ucs_callback_t cb;
    void *arg;
} ucs_callbackq_elem_t;

typedef struct ucs_callbackq_priv ucs_callbackq_priv_t;

typedef struct ucs_callbackq {
    ucs_callbackq_elem_t fast_elems[UCS_CALLBACKQ_FAST_COUNT + 1]; /* up to the first NULL cb */
    ucs_callbackq_priv_t *priv;
} ucs_callbackq_t;

typedef void *ucs_callbackq_key_t;
typedef int (*ucs_callbackq_predicate_t)(const ucs_callbackq_elem_t *elem, void *arg);

/* Makes an empty queue in the caller's memory. */
ucs_status_t ucs_callbackq_init(ucs_callbackq_t *cbq);

/* Drops whatever is still queued. */
void ucs_callbackq_cleanup(ucs_callbackq_t *cbq);

/* Each returns an id to remove the callback by, or UCS_CALLBACKQ_ID_NULL if memory ran out. */
int ucs_callbackq_add(ucs_callbackq_t *cbq, ucs_callback_t cb, void *arg);
int ucs_callbackq_add_safe(ucs_callbackq_t *cbq, ucs_callback_t cb, void *arg);

/*
 * Each returns the argument of the callback. A dispatch that is under way on another thread may
 * still call it once.
 */
void *ucs_callbackq_remove(ucs_callbackq_t *cbq, int id);
void *ucs_callbackq_remove_safe(ucs_callbackq_t *cbq, int id);

/*
 * Runs `cb` once. One-shots run in order. One that adds itself again cannot keep a dispatch from
 * returning.
 */
void ucs_callbackq_add_oneshot(ucs_callbackq_t *cbq, ucs_callbackq_key_t key, ucs_callback_t cb,
                               void *arg);

/* Cancels the one-shots of `key` that `pred` picks (all, if NULL). `pred` may not use `cbq`. */
void ucs_callbackq_remove_oneshot(ucs_callbackq_t *cbq, ucs_callbackq_key_t key,
                                  ucs_callbackq_predicate_t pred, void *arg);

/* Runs the callbacks and adds up their results. */
static inline unsigned ucs_callbackq_dispatch(ucs_callbackq_t *cbq)
{
    const ucs_callbackq_elem_t *slot = cbq->fast_elems;
    unsigned work = 0;
    ucs_callback_t cb;

    /* Pairs with the release by which another thread fills a slot, argument first. */
    while ((cb = __atomic_load_n(&slot->cb, __ATOMIC_ACQUIRE)) != NULL) {
        work += cb(slot++->arg);
    }
    return work;
}

END_C_DECLS

#endif

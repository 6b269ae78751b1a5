/*
 * Keeps the array that ucs_callbackq_dispatch walks.
 *
 * All callbacks are in a table that is indexed by id and guarded by a lock. The array is a copy of
 * the first few, and only the queue's owner rearranges it. Another thread may make two changes that
 * are safe during a dispatch: replace a callback by one that does nothing, and append the service
 * callback. The service callback runs on the owner's thread. It calls the callbacks that are not in
 * the array, then the one-shots, and then rearranges the array.
 */
#include <ucs/datastruct/callbackq.h>
#include <ucs/debug/log.h>
#include <ucs/sys/compiler.h>

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    ucs_callbackq_elem_t elem;  /* a NULL cb marks a free id */
    ucs_callbackq_elem_t *slot; /* its place in the array, or NULL */
} ucs_callbackq_entry_t;

typedef struct {
    ucs_list_link_t link;
    ucs_callbackq_elem_t elem;
    ucs_callbackq_key_t key;
    uint64_t serial;
} ucs_callbackq_oneshot_t;

struct ucs_callbackq_priv {
    pthread_mutex_t lock;
    ucs_callbackq_entry_t *entries;
    int capacity;
    int num_slots; /* in use, the service callback aside */
    ucs_list_link_t oneshots;
    uint64_t next_serial;
};

static unsigned ucs_callbackq_service(void *arg);

static unsigned ucs_callbackq_nothing(void *arg)
{
    return 0;
}

static void ucs_callbackq_request_service(ucs_callbackq_t *cbq)
{
    ucs_callbackq_elem_t *slot = &cbq->fast_elems[cbq->priv->num_slots];

    if (slot->cb == NULL) {
        slot->arg = cbq;
        __atomic_store_n(&slot->cb, ucs_callbackq_service, __ATOMIC_RELEASE);
    }
}

/*
 * Rebuilds the array; only the owner may call it. Every unused slot is cleared, since a running
 * dispatch may already be past the new end.
 */
static void ucs_callbackq_arrange(ucs_callbackq_t *cbq)
{
    ucs_callbackq_priv_t *priv = cbq->priv;
    bool needs_service = !ucs_list_is_empty(&priv->oneshots);

    memset(cbq->fast_elems, 0, sizeof(cbq->fast_elems));
    priv->num_slots = 0;
    for (int id = 0; id < priv->capacity; id++) {
        ucs_callbackq_entry_t *entry = &priv->entries[id];

        entry->slot = NULL;
        if (entry->elem.cb != NULL && priv->num_slots < UCS_CALLBACKQ_FAST_COUNT - 1) {
            entry->slot = &cbq->fast_elems[priv->num_slots++];
            *entry->slot = entry->elem;
        } else if (entry->elem.cb != NULL) {
            needs_service = true;
        }
    }
    if (needs_service) {
        ucs_callbackq_request_service(cbq);
    }
}

static unsigned ucs_callbackq_call_unlocked(ucs_callbackq_priv_t *priv, ucs_callbackq_elem_t elem)
{
    pthread_mutex_unlock(&priv->lock);
    unsigned work = elem.cb(elem.arg);
    pthread_mutex_lock(&priv->lock);
    return work;
}

static unsigned ucs_callbackq_service(void *arg)
{
    ucs_callbackq_t *cbq = arg;
    ucs_callbackq_priv_t *priv = cbq->priv;
    unsigned work = 0;

    pthread_mutex_lock(&priv->lock);
    for (int id = 0; id < priv->capacity; id++) {
        if (priv->entries[id].elem.cb != NULL && priv->entries[id].slot == NULL) {
            work += ucs_callbackq_call_unlocked(priv, priv->entries[id].elem);
        }
    }

    for (uint64_t end = priv->next_serial;
         !ucs_list_is_empty(&priv->oneshots) &&
         ucs_list_head(&priv->oneshots, ucs_callbackq_oneshot_t, link)->serial < end;) {
        ucs_callbackq_oneshot_t *oneshot =
            ucs_list_extract_head(&priv->oneshots, ucs_callbackq_oneshot_t, link);

        work += ucs_callbackq_call_unlocked(priv, oneshot->elem);
        free(oneshot);
    }

    ucs_callbackq_arrange(cbq);
    pthread_mutex_unlock(&priv->lock);
    return work;
}

ucs_status_t ucs_callbackq_init(ucs_callbackq_t *cbq)
{
    *cbq = (ucs_callbackq_t){.priv = calloc(1, sizeof(*cbq->priv))};
    if (cbq->priv == NULL) {
        ucs_error("out of memory for a callback queue");
        return UCS_ERR_NO_MEMORY;
    }
    pthread_mutex_init(&cbq->priv->lock, NULL);
    ucs_list_head_init(&cbq->priv->oneshots);
    return UCS_OK;
}

void ucs_callbackq_cleanup(ucs_callbackq_t *cbq)
{
    ucs_callbackq_oneshot_t *oneshot, *next;

    ucs_list_for_each_safe (oneshot, next, &cbq->priv->oneshots, link) {
        free(oneshot);
    }
    pthread_mutex_destroy(&cbq->priv->lock);
    free(cbq->priv->entries);
    free(cbq->priv);
}

static int ucs_callbackq_free_id(ucs_callbackq_priv_t *priv)
{
    int id = 0;

    while (id < priv->capacity && priv->entries[id].elem.cb != NULL) {
        id++;
    }
    if (id == priv->capacity) {
        ucs_callbackq_entry_t *entries = realloc(priv->entries, (id + 1) * sizeof(*entries));

        if (entries == NULL) {
            ucs_error("out of memory for a progress callback");
            return UCS_CALLBACKQ_ID_NULL;
        }
        priv->entries = entries;
        priv->capacity++;
    }
    return id;
}

/*
 * `publish` updates the array: directly for the owner, or through the service callback for another
 * thread.
 */
static int ucs_callbackq_insert(ucs_callbackq_t *cbq, ucs_callback_t cb, void *arg,
                                void (*publish)(ucs_callbackq_t *))
{
    pthread_mutex_lock(&cbq->priv->lock);
    int id = ucs_callbackq_free_id(cbq->priv);
    if (id != UCS_CALLBACKQ_ID_NULL) {
        cbq->priv->entries[id] = (ucs_callbackq_entry_t){{cb, arg}, NULL};
        publish(cbq);
    }
    pthread_mutex_unlock(&cbq->priv->lock);
    return id;
}

static void *ucs_callbackq_erase(ucs_callbackq_t *cbq, int id, void (*publish)(ucs_callbackq_t *))
{
    void *arg = NULL;

    pthread_mutex_lock(&cbq->priv->lock);
    if (id >= 0 && id < cbq->priv->capacity) {
        ucs_callbackq_entry_t *entry = &cbq->priv->entries[id];

        if (entry->slot != NULL) {
            __atomic_store_n(&entry->slot->cb, ucs_callbackq_nothing, __ATOMIC_RELAXED);
        }
        arg = entry->elem.arg;
        *entry = (ucs_callbackq_entry_t){.slot = NULL};
        publish(cbq);
    }
    pthread_mutex_unlock(&cbq->priv->lock);
    return arg;
}

int ucs_callbackq_add(ucs_callbackq_t *cbq, ucs_callback_t cb, void *arg)
{
    return ucs_callbackq_insert(cbq, cb, arg, ucs_callbackq_arrange);
}

int ucs_callbackq_add_safe(ucs_callbackq_t *cbq, ucs_callback_t cb, void *arg)
{
    return ucs_callbackq_insert(cbq, cb, arg, ucs_callbackq_request_service);
}

void *ucs_callbackq_remove(ucs_callbackq_t *cbq, int id)
{
    return ucs_callbackq_erase(cbq, id, ucs_callbackq_arrange);
}

void *ucs_callbackq_remove_safe(ucs_callbackq_t *cbq, int id)
{
    return ucs_callbackq_erase(cbq, id, ucs_callbackq_request_service);
}

void ucs_callbackq_add_oneshot(ucs_callbackq_t *cbq, ucs_callbackq_key_t key, ucs_callback_t cb,
                               void *arg)
{
    ucs_callbackq_oneshot_t *oneshot = malloc(sizeof(*oneshot));

    if (oneshot == NULL) {
        ucs_error("out of memory for a one-shot callback");
        return;
    }

    pthread_mutex_lock(&cbq->priv->lock);
    *oneshot = (ucs_callbackq_oneshot_t){
        .elem = {cb, arg}, .key = key, .serial = cbq->priv->next_serial++};
    ucs_list_add_tail(&cbq->priv->oneshots, &oneshot->link);
    ucs_callbackq_request_service(cbq);
    pthread_mutex_unlock(&cbq->priv->lock);
}

void ucs_callbackq_remove_oneshot(ucs_callbackq_t *cbq, ucs_callbackq_key_t key,
                                  ucs_callbackq_predicate_t pred, void *arg)
{
    ucs_callbackq_oneshot_t *oneshot, *next;

    pthread_mutex_lock(&cbq->priv->lock);
    ucs_list_for_each_safe (oneshot, next, &cbq->priv->oneshots, link) {
        if (oneshot->key == key && (pred == NULL || pred(&oneshot->elem, arg))) {
            ucs_list_del(&oneshot->link);
            free(oneshot);
        }
    }
    pthread_mutex_unlock(&cbq->priv->lock);
}

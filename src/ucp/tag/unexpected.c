/* The unexpected messages and their indexes; see unexpected.h. */
#include <ucp/tag/match.h>

#include <stdlib.h>

/* An array of this size is never compacted or shrunk. */
#define UCP_UNEXPECTED_MIN_CAPACITY 64U

/* A queue of up to this many slots is scanned whole: under many masks that beats making indexes. */
#define UCP_UNEXPECTED_SHORT 256U

/* Marks an empty bucket. No slot has this number. */
#define UCP_UNEXPECTED_NONE UINT32_MAX

/* What a search compares: the tag under a mask, or the sender and the request of an RTS. */
typedef struct {
    bool is_by_request;
    ucp_tag_t mask;
    uint64_t key; /* the masked tag, or the request */
    ucp_ep_h ep;
} ucp_unexpected_query_t;

/*
 * The slots of a bucket form a ring, oldest first, and the bucket names the newest. A hole stays in
 * its ring until a search meets it.
 */
typedef struct ucp_unexpected_index {
    struct ucp_unexpected_index *next_index;
    bool is_by_request;
    ucp_tag_t mask;
    uint32_t end;      /* the slots before this one are in the index */
    uint32_t *buckets; /* as many as the array's capacity */
    uint32_t next[];   /* for each slot, the next one in its ring */
} ucp_unexpected_index_t;

static void ucp_unexpected_drop_indexes(ucp_unexpected_t *queue)
{
    while (queue->indexes != NULL) {
        ucp_unexpected_index_t *index = queue->indexes;
        queue->indexes = index->next_index;
        free(index);
    }
    *queue->index_bytes = 0;
}

/* Closes the holes, and leaves room for a quarter more. Without memory, the size stays the same. */
static void ucp_unexpected_repack(ucp_unexpected_t *queue)
{
    ucp_unexpected_drop_indexes(queue);
    if (queue->count < queue->end) {
        uint32_t count = 0;
        for (uint32_t slot = queue->first; slot < queue->end; slot++) {
            if (queue->slots[slot].desc != NULL) {
                queue->slots[slot].desc->slot = count;
                queue->slots[count++] = queue->slots[slot];
            }
        }
        queue->first = 0;
        queue->end = count;
    }

    size_t capacity = ucs_max(queue->count + queue->count / 4UL, UCP_UNEXPECTED_MIN_CAPACITY);
    ucp_unexpected_slot_t *slots = capacity != queue->capacity && capacity < UCP_UNEXPECTED_NONE
                                       ? realloc(queue->slots, capacity * sizeof(*slots))
                                       : NULL;
    if (slots != NULL) {
        queue->slots = slots;
        queue->capacity = capacity;
    }
}

void ucp_unexpected_release(ucp_unexpected_t *queue, ucs_list_link_t *list)
{
    for (uint32_t slot = queue->first; slot < queue->end; slot++) {
        if (queue->slots[slot].desc != NULL) {
            ucs_list_add_tail(list, &queue->slots[slot].desc->link);
        }
    }
    ucp_unexpected_drop_indexes(queue);
    free(queue->slots);
}

bool ucp_unexpected_add(ucp_unexpected_t *queue, ucp_recv_desc_t *desc)
{
    if (ucs_unlikely(queue->end == queue->capacity)) {
        ucp_unexpected_repack(queue);
        if (queue->end == queue->capacity) {
            return false;
        }
    }
    desc->slot = queue->end;
    queue->slots[queue->end++] = (ucp_unexpected_slot_t){desc->tag, desc};
    queue->count++;
    return true;
}

void ucp_unexpected_remove(ucp_unexpected_t *queue, const ucp_recv_desc_t *desc)
{
    queue->slots[desc->slot].desc = NULL;
    queue->count--;
    while (queue->first < queue->end && queue->slots[queue->first].desc == NULL) {
        queue->first++;
    }
    if (queue->count == 0 ||
        (queue->count < queue->end / 2 && queue->end > UCP_UNEXPECTED_MIN_CAPACITY)) {
        ucp_unexpected_repack(queue);
    }
}

/* Returns a message's key in an index. In the index by request, an eager message uses its slot. */
UCS_INLINE uint64_t ucp_unexpected_key(const ucp_unexpected_slot_t *slot,
                                       const ucp_unexpected_query_t *query)
{
    if (!query->is_by_request) {
        return slot->tag & query->mask;
    }
    return slot->desc->flags & UCP_DESC_RTS ? ((const ucp_wire_rts_t *)slot->desc->data)->request
                                            : slot->desc->slot;
}

UCS_INLINE bool ucp_unexpected_fits(const ucp_unexpected_slot_t *slot,
                                    const ucp_unexpected_query_t *query)
{
    if (!query->is_by_request) {
        return ucp_unexpected_key(slot, query) == query->key && slot->desc != NULL;
    }
    return slot->desc != NULL && (slot->desc->flags & UCP_DESC_RTS) &&
           slot->desc->ep == query->ep && ucp_unexpected_key(slot, query) == query->key;
}

static uint32_t *ucp_unexpected_bucket(const ucp_unexpected_t *queue,
                                       const ucp_unexpected_index_t *index, uint64_t key)
{
    return &index->buckets[(uint64_t)ucs_hash_words(0, key) * queue->capacity >> 32];
}

/* Finds or makes the query's index. Returns NULL if there are too many, or memory has run out. */
static ucp_unexpected_index_t *ucp_unexpected_get_index(ucp_unexpected_t *queue,
                                                        const ucp_unexpected_query_t *query)
{
    ucp_unexpected_index_t *index = queue->indexes;
    unsigned count = 0;

    for (; index != NULL; index = index->next_index, count++) {
        if (index->mask == query->mask && index->is_by_request == query->is_by_request) {
            return index;
        }
    }

    size_t array_bytes = queue->capacity * sizeof(uint32_t);
    if (!ucp_match_may_index(count, query->mask) ||
        (index = malloc(sizeof(*index) + 2 * array_bytes)) == NULL) {
        return NULL;
    }
    *index = (ucp_unexpected_index_t){queue->indexes, query->is_by_request, query->mask, 0,
                                      index->next + queue->capacity};
    memset(index->buckets, 0xff, array_bytes);
    queue->indexes = index;
    *queue->index_bytes += 2 * array_bytes;
    return index;
}

static void ucp_unexpected_link(ucp_unexpected_index_t *index, uint32_t *bucket, uint32_t slot)
{
    if (*bucket == UCP_UNEXPECTED_NONE) {
        index->next[slot] = slot;
    } else {
        index->next[slot] = index->next[*bucket];
        index->next[*bucket] = slot;
    }
    *bucket = slot;
}

static ucp_recv_desc_t *ucp_unexpected_look_up(ucp_unexpected_t *queue,
                                               ucp_unexpected_index_t *index,
                                               const ucp_unexpected_query_t *query)
{
    uint32_t *bucket = ucp_unexpected_bucket(queue, index, query->key);
    const uint32_t newest = *bucket;

    for (uint32_t before = newest, slot = UCP_UNEXPECTED_NONE; slot != newest;) {
        slot = index->next[before];
        if (ucp_unexpected_fits(&queue->slots[slot], query)) {
            return queue->slots[slot].desc;
        }
        if (queue->slots[slot].desc != NULL) {
            before = slot;
            continue;
        }
        index->next[before] = index->next[slot];
        if (slot == newest) {
            *bucket = before != slot ? before : UCP_UNEXPECTED_NONE;
        }
    }
    return NULL;
}

/* Looks at the slots from `from` up to `to`, and adds those that it passes to the index, if any. */
UCS_INLINE ucp_recv_desc_t *ucp_unexpected_scan(ucp_unexpected_t *queue,
                                                ucp_unexpected_index_t *index,
                                                const ucp_unexpected_query_t *query, uint32_t from,
                                                uint32_t to)
{
    for (uint32_t number = from; number < to; number++) {
        const ucp_unexpected_slot_t *slot = &queue->slots[number];
        if (ucp_unexpected_fits(slot, query)) {
            return slot->desc;
        }
        if (index != NULL && slot->desc != NULL) {
            uint64_t key = ucp_unexpected_key(slot, query);
            ucp_unexpected_link(index, ucp_unexpected_bucket(queue, index, key), number);
        }
        if (index != NULL) {
            index->end = number + 1;
        }
    }
    return NULL;
}

UCS_INLINE ucp_recv_desc_t *ucp_unexpected_search(ucp_unexpected_t *queue,
                                                  const ucp_unexpected_query_t *query)
{
    uint32_t whole = query->mask == UINT64_MAX ? 4 * UCP_MATCH_SHORT_WALK : UCP_UNEXPECTED_SHORT;
    uint32_t near =
        queue->end - queue->first <= whole ? queue->end : queue->first + UCP_MATCH_SHORT_WALK;

    ucp_recv_desc_t *desc = ucp_unexpected_scan(queue, NULL, query, queue->first, near);
    if (desc != NULL || near == queue->end) {
        return desc;
    }
    ucp_unexpected_index_t *index = ucp_unexpected_get_index(queue, query);
    if (index == NULL) {
        return ucp_unexpected_scan(queue, NULL, query, near, queue->end);
    }
    return ucp_unexpected_look_up(queue, index, query)
               ?: ucp_unexpected_scan(queue, index, query, ucs_max(index->end, queue->first),
                                      queue->end);
}

ucp_recv_desc_t *ucp_unexpected_find(ucp_unexpected_t *queue, ucp_tag_t tag, ucp_tag_t mask)
{
    return ucp_unexpected_search(queue, &(ucp_unexpected_query_t){false, mask, tag & mask, NULL});
}

ucp_recv_desc_t *ucp_unexpected_find_rts(ucp_unexpected_t *queue, ucp_ep_h ep, uint64_t request)
{
    return ucp_unexpected_search(queue, &(ucp_unexpected_query_t){true, UINT64_MAX, request, ep});
}

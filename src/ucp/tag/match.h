/*
 * Tag matching: posted receives and unexpected messages, each in one list, oldest first.
 *
 * Most matches are at the head of a list, and cost a compare. When a search has to go far, the list
 * gets an index until it is next empty: a hash table keyed by a mask and the tag under that mask.
 * Programs use a handful of masks, so a search is then a handful of lookups.
 */
#ifndef UCP_MATCH_H
#define UCP_MATCH_H

#include <ucp/core/desc.h>

#include <ucs/datastruct/hash.h>
#include <ucs/datastruct/pool.h>

/* Beyond this many masks, searches are linear. */
#define UCP_MATCH_MAX_MASKS 16

typedef struct {
    ucs_list_link_t link;
    ucp_tag_t tag;
    ucp_tag_t mask;
    uint64_t sequence; /* these two only while there is an index */
    ucs_hash_node_t node;
} ucp_match_entry_t;

typedef struct {
    ucs_list_link_t list;
    unsigned mask_count; /* 0 while there is no index */
    bool is_linear;      /* an index was tried, and is not to be tried again until it empties */
    bool has_senders;    /* the index also finds an announcement by its endpoint and request */
    ucp_tag_t masks[UCP_MATCH_MAX_MASKS];
    ucs_hash_t index;
} ucp_match_list_t;

typedef struct {
    ucp_match_list_t posted;
    ucp_match_list_t unexpected;
    uint64_t next_sequence;
    ucs_pool_t nodes; /* an unexpected message has one for each mask of the index */
} ucp_matcher_t;

void ucp_match_init(ucp_matcher_t *matcher);
void ucp_match_cleanup(ucp_matcher_t *matcher);

/* Moves every unexpected message to another list. */
void ucp_match_release_unexpected(ucp_matcher_t *matcher, ucs_list_link_t *list);

void ucp_match_index_posted(ucp_matcher_t *matcher, ucp_match_entry_t *entry);
void ucp_match_remove_posted(ucp_matcher_t *matcher, ucp_match_entry_t *entry);
ucp_match_entry_t *ucp_match_search_posted(ucp_matcher_t *matcher, ucp_tag_t tag);

void ucp_match_add_unexpected(ucp_matcher_t *matcher, ucp_recv_desc_t *desc);
void ucp_match_remove_unexpected(ucp_matcher_t *matcher, ucp_recv_desc_t *desc);
ucp_recv_desc_t *ucp_match_search_unexpected(ucp_matcher_t *matcher, ucp_tag_t tag, ucp_tag_t mask);

/* The memory that the index of unexpected messages takes for its masks beyond the first. */
size_t ucp_match_further_bytes(const ucp_matcher_t *matcher);

/* The unexpected announcement of a sender's request, or NULL. */
ucp_recv_desc_t *ucp_match_find_announced(ucp_matcher_t *matcher, ucp_ep_h ep, uint64_t request);

UCS_INLINE bool ucp_tags_match(ucp_tag_t a, ucp_tag_t b, ucp_tag_t mask)
{
    return ((a ^ b) & mask) == 0;
}

/* Whether a new receive can match nothing, and needs no index: ucp_match_append() then posts it. */
UCS_INLINE bool ucp_match_is_plain(const ucp_matcher_t *matcher)
{
    return ucs_list_is_empty(&matcher->unexpected.list) && matcher->posted.mask_count == 0;
}

UCS_INLINE void ucp_match_append(ucp_matcher_t *matcher, ucp_match_entry_t *entry, ucp_tag_t tag,
                                 ucp_tag_t mask)
{
    entry->tag = tag;
    ucs_list_add_tail(&matcher->posted.list, &entry->link);
    entry->mask = mask;
}

UCS_INLINE void ucp_match_post(ucp_matcher_t *matcher, ucp_match_entry_t *entry, ucp_tag_t tag,
                               ucp_tag_t mask)
{
    ucp_match_append(matcher, entry, tag, mask);
    if (ucs_unlikely(matcher->posted.mask_count > 0)) {
        ucp_match_index_posted(matcher, entry);
    }
}

/* The oldest receive, if this tag matches it and leaving its list is all that removes it. */
UCS_INLINE ucp_match_entry_t *ucp_match_peek_posted(ucp_matcher_t *matcher, ucp_tag_t tag)
{
    ucp_match_list_t *posted = &matcher->posted;
    if (ucs_list_is_empty(&posted->list) || posted->mask_count > 0 || posted->is_linear) {
        return NULL;
    }

    ucp_match_entry_t *entry = ucs_list_head(&posted->list, ucp_match_entry_t, link);
    return ucp_tags_match(tag, entry->tag, entry->mask) ? entry : NULL;
}

/* Removes and returns the oldest receive that a message with this tag matches, or NULL. */
UCS_INLINE ucp_match_entry_t *ucp_match_take_posted(ucp_matcher_t *matcher, ucp_tag_t tag)
{
    if (ucs_list_is_empty(&matcher->posted.list)) {
        return NULL;
    }

    ucp_match_entry_t *entry = ucp_match_peek_posted(matcher, tag);
    if (ucs_likely(entry != NULL)) {
        ucs_list_del(&entry->link);
        return entry;
    }

    entry = ucp_match_search_posted(matcher, tag);
    if (entry != NULL) {
        ucp_match_remove_posted(matcher, entry);
    }
    return entry;
}

/* The oldest unexpected message that a receive would match, or NULL. It stays where it is. */
UCS_INLINE ucp_recv_desc_t *ucp_match_find_unexpected(ucp_matcher_t *matcher, ucp_tag_t tag,
                                                      ucp_tag_t mask)
{
    return ucs_list_is_empty(&matcher->unexpected.list)
               ? NULL
               : ucp_match_search_unexpected(matcher, tag, mask);
}

#endif

/*
 * Tag matching: the posted receives, in a list, oldest first. unexpected.h has the other half.
 *
 * Most matches are at the head of the list, and cost a compare. When a search has to go far, the
 * list gets an index until it is next empty: a hash table keyed by a mask and the tag under that
 * mask. Programs use a handful of masks, so a search is then a handful of lookups.
 */
#pragma once

#include <ucp/tag/unexpected.h>

#include <ucs/datastruct/hash.h>

/* Walking this many entries costs about as much as a lookup. */
#define UCP_MATCH_SHORT_WALK 8U

/* This many masks are indexed, plus the full mask. Any further mask is searched linearly. */
#define UCP_MATCH_MAX_MASKS 32

typedef struct UCP_MAY_ALIAS {
    ucs_list_link_t link;
    ucp_tag_t tag;
    ucp_tag_t mask;
    uint64_t sequence; /* these three are set only while there is an index */
    bool is_hashed;    /* otherwise the node's link is on the list of others */
    ucs_hash_node_t node;
} ucp_match_entry_t;

typedef struct {
    ucs_list_link_t list;
    unsigned mask_count; /* 0 while there is no index */
    uint64_t next_sequence;
    ucs_hash_t index;
    ucs_list_link_t others; /* the receives whose masks the index has no room for */
    ucp_tag_t masks[UCP_MATCH_MAX_MASKS + 1];
} ucp_posted_t;

typedef struct {
    ucp_unexpected_t unexpected;
    ucp_posted_t posted;
} ucp_matcher_t;

void ucp_match_init(ucp_matcher_t *matcher, size_t *index_bytes);
void ucp_match_cleanup(ucp_matcher_t *matcher);

/* Adds a receive that has been appended to the index, which exists or is being built. */
void ucp_match_index_posted(ucp_matcher_t *matcher, ucp_match_entry_t *entry);
void ucp_match_remove_posted(ucp_matcher_t *matcher, ucp_match_entry_t *entry);
ucp_match_entry_t *ucp_match_search_posted(ucp_matcher_t *matcher, ucp_tag_t tag);

/* Whether a new mask gets an index, when this many have one already. */
UCS_INLINE bool ucp_match_may_index(unsigned indexed_count, ucp_tag_t mask)
{
    return indexed_count < UCP_MATCH_MAX_MASKS || mask == UINT64_MAX;
}

UCS_INLINE bool ucp_tags_match(ucp_tag_t a, ucp_tag_t b, ucp_tag_t mask)
{
    return ((a ^ b) & mask) == 0;
}

/* Whether a new receive can match nothing, and needs no index: ucp_match_append() then posts it. */
UCS_INLINE bool ucp_match_is_plain(const ucp_matcher_t *matcher)
{
    return matcher->unexpected.count == 0 && matcher->posted.mask_count == 0;
}

UCS_INLINE void ucp_match_append(ucp_matcher_t *matcher, ucp_match_entry_t *entry, ucp_tag_t tag,
                                 ucp_tag_t mask)
{
    entry->tag = tag;
    ucs_list_add_tail(&matcher->posted.list, &entry->link);
    entry->mask = mask;
}

/* Returns the oldest receive if this tag matches it and there is no index to take it out of. */
UCS_INLINE ucp_match_entry_t *ucp_match_peek_posted(ucp_matcher_t *matcher, ucp_tag_t tag)
{
    ucp_posted_t *posted = &matcher->posted;
    if (ucs_list_is_empty(&posted->list) || posted->mask_count > 0) {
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

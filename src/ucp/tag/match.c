#include <ucp/tag/match.h>

/* Walking this many entries costs about as much as a lookup. */
#define UCP_MATCH_SHORT_WALK 8

typedef struct ucp_match_node {
    struct ucp_match_node *next; /* the message's node for another mask */
    ucp_recv_desc_t *desc;
    ucs_hash_node_t node;
} ucp_match_node_t;

static void ucp_match_list_init(ucp_match_list_t *list)
{
    ucs_list_head_init(&list->list);
    ucs_hash_init(&list->index);
}

void ucp_match_init(ucp_matcher_t *matcher)
{
    *matcher = (ucp_matcher_t){0};
    ucp_match_list_init(&matcher->posted);
    ucp_match_list_init(&matcher->unexpected);
    ucs_pool_init(&matcher->nodes, sizeof(ucp_match_node_t), NULL, NULL);
}

void ucp_match_cleanup(ucp_matcher_t *matcher)
{
    ucs_hash_cleanup(&matcher->posted.index);
    ucs_hash_cleanup(&matcher->unexpected.index);
    ucs_pool_cleanup(&matcher->nodes, NULL);
}

void ucp_match_release_unexpected(ucp_matcher_t *matcher, ucs_list_link_t *list)
{
    ucs_list_splice_tail(list, &matcher->unexpected.list);
    ucs_list_head_init(&matcher->unexpected.list);
}

static bool ucp_match_has_mask(const ucp_match_list_t *list, ucp_tag_t mask)
{
    for (unsigned i = 0; i < list->mask_count; i++) {
        if (list->masks[i] == mask) {
            return true;
        }
    }
    return false;
}

static void ucp_match_unlink(ucp_match_list_t *list, ucs_list_link_t *link)
{
    ucs_list_del(link);
    if (ucs_list_is_empty(&list->list)) {
        list->mask_count = 0;
        list->is_linear = list->has_senders = false;
    }
}

static void ucp_match_give_up_index(ucp_match_list_t *list)
{
    ucs_hash_cleanup(&list->index);
    list->mask_count = 0;
    list->has_senders = false;
    list->is_linear = true;
}

void ucp_match_index_posted(ucp_matcher_t *matcher, ucp_match_entry_t *entry)
{
    ucp_match_list_t *posted = &matcher->posted;

    if (!ucp_match_has_mask(posted, entry->mask)) {
        if (posted->mask_count == UCP_MATCH_MAX_MASKS) {
            ucp_match_give_up_index(posted);
            return;
        }
        posted->masks[posted->mask_count++] = entry->mask;
    }
    entry->sequence = matcher->next_sequence++;
    ucs_hash_add(&posted->index, &entry->node, entry->mask, entry->tag & entry->mask);
}

void ucp_match_remove_posted(ucp_matcher_t *matcher, ucp_match_entry_t *entry)
{
    if (matcher->posted.mask_count > 0) {
        ucs_hash_remove(&matcher->posted.index, &entry->node);
    }
    ucp_match_unlink(&matcher->posted, &entry->link);
}

static ucp_match_entry_t *ucp_match_walk_posted(ucp_match_list_t *posted, ucp_tag_t tag,
                                                size_t *steps_left)
{
    ucp_match_entry_t *entry;
    ucs_list_for_each (entry, &posted->list, link) {
        if (ucp_tags_match(tag, entry->tag, entry->mask)) {
            return entry;
        }
        if (--*steps_left == 0) {
            break;
        }
    }
    return NULL;
}

ucp_match_entry_t *ucp_match_search_posted(ucp_matcher_t *matcher, ucp_tag_t tag)
{
    ucp_match_list_t *posted = &matcher->posted;
    ucp_match_entry_t *entry, *oldest = NULL;
    size_t steps_left = UCP_MATCH_SHORT_WALK;

    if (posted->mask_count == 0 && !posted->is_linear) {
        entry = ucp_match_walk_posted(posted, tag, &steps_left);
        if (steps_left > 0) {
            return entry;
        }
        ucs_list_for_each (entry, &posted->list, link) {
            if (!posted->is_linear) {
                ucp_match_index_posted(matcher, entry);
            }
        }
    }
    if (posted->is_linear) {
        steps_left = SIZE_MAX;
        return ucp_match_walk_posted(posted, tag, &steps_left);
    }

    for (unsigned i = 0; i < posted->mask_count; i++) {
        ucs_hash_node_t *node =
            ucs_hash_find(&posted->index, posted->masks[i], tag & posted->masks[i]);
        entry = node != NULL ? ucs_container_of(node, ucp_match_entry_t, node) : NULL;
        if (entry != NULL && (oldest == NULL || entry->sequence < oldest->sequence)) {
            oldest = entry;
        }
    }
    return oldest;
}

static void ucp_match_free_nodes(ucp_matcher_t *matcher, ucp_recv_desc_t *desc)
{
    while (desc->nodes != NULL) {
        ucp_match_node_t *node = desc->nodes;
        desc->nodes = node->next;
        if (!matcher->unexpected.is_linear) {
            ucs_hash_remove(&matcher->unexpected.index, &node->node);
        }
        ucs_pool_put(&matcher->nodes, node);
    }
}

/* Without memory the index is given up. Its nodes stay with their messages, and go with them. */
static void ucp_match_index_unexpected(ucp_matcher_t *matcher, ucp_recv_desc_t *desc,
                                       ucp_tag_t mask, ucp_tag_t bits)
{
    ucp_match_node_t *node = matcher->unexpected.is_linear ? NULL : ucs_pool_get(&matcher->nodes);
    if (node == NULL) {
        ucp_match_give_up_index(&matcher->unexpected);
        return;
    }
    node->desc = desc;
    node->next = desc->nodes;
    desc->nodes = node;
    ucs_hash_add(&matcher->unexpected.index, &node->node, mask, bits);
}

static uint64_t ucp_match_request_of(const ucp_recv_desc_t *announcement)
{
    return ((const ucp_wire_rts_t *)announcement->data)->request;
}

/* An endpoint's address serves as the mask. That lacks the lowest bit, so no tag gives this key. */
static uint64_t ucp_match_sender_bits(uint64_t request)
{
    return request << 1 | 1;
}

static void ucp_match_index_sender(ucp_matcher_t *matcher, ucp_recv_desc_t *desc)
{
    if (desc->flags & UCP_DESC_RTS) {
        ucp_match_index_unexpected(matcher, desc, (uintptr_t)desc->ep,
                                   ucp_match_sender_bits(ucp_match_request_of(desc)));
    }
}

void ucp_match_add_unexpected(ucp_matcher_t *matcher, ucp_recv_desc_t *desc)
{
    ucp_match_list_t *unexpected = &matcher->unexpected;

    desc->nodes = NULL;
    ucs_list_add_tail(&unexpected->list, &desc->link);
    for (unsigned i = 0; i < unexpected->mask_count; i++) {
        ucp_match_index_unexpected(matcher, desc, unexpected->masks[i],
                                   desc->tag & unexpected->masks[i]);
    }
    if (ucs_unlikely(unexpected->has_senders)) {
        ucp_match_index_sender(matcher, desc);
    }
}

void ucp_match_remove_unexpected(ucp_matcher_t *matcher, ucp_recv_desc_t *desc)
{
    ucp_match_free_nodes(matcher, desc);
    ucp_match_unlink(&matcher->unexpected, &desc->link);
}

ucp_recv_desc_t *ucp_match_search_unexpected(ucp_matcher_t *matcher, ucp_tag_t tag, ucp_tag_t mask)
{
    ucp_match_list_t *unexpected = &matcher->unexpected;
    ucp_recv_desc_t *desc;
    size_t steps = 0;

    if (ucp_match_has_mask(unexpected, mask)) {
        ucs_hash_node_t *node = ucs_hash_find(&unexpected->index, mask, tag & mask);
        return node != NULL ? ucs_container_of(node, ucp_match_node_t, node)->desc : NULL;
    }

    ucp_recv_desc_t *found = NULL;
    ucs_list_for_each (desc, &unexpected->list, link) {
        if (ucp_tags_match(desc->tag, tag, mask)) {
            found = desc;
            break;
        }
        steps++;
    }

    if (steps > UCP_MATCH_SHORT_WALK && !unexpected->is_linear &&
        unexpected->mask_count < UCP_MATCH_MAX_MASKS) {
        unexpected->masks[unexpected->mask_count++] = mask;
        ucs_list_for_each (desc, &unexpected->list, link) {
            ucp_match_index_unexpected(matcher, desc, mask, desc->tag & mask);
        }
    }
    return found;
}

/* The table has up to four buckets for a node. */
size_t ucp_match_further_bytes(const ucp_matcher_t *matcher)
{
    size_t nodes = matcher->unexpected.index.count, masks = matcher->unexpected.mask_count;
    size_t each = sizeof(ucp_match_node_t) + 4 * sizeof(ucs_list_link_t);

    return masks > 1 ? (nodes - nodes / masks) * each : 0;
}

ucp_recv_desc_t *ucp_match_find_announced(ucp_matcher_t *matcher, ucp_ep_h ep, uint64_t request)
{
    ucp_match_list_t *unexpected = &matcher->unexpected;
    ucp_recv_desc_t *desc;

    if (!unexpected->has_senders && !unexpected->is_linear) {
        unexpected->has_senders = true;
        ucs_list_for_each (desc, &unexpected->list, link) {
            ucp_match_index_sender(matcher, desc);
        }
    }
    if (unexpected->has_senders) {
        ucs_hash_node_t *node =
            ucs_hash_find(&unexpected->index, (uintptr_t)ep, ucp_match_sender_bits(request));
        return node != NULL ? ucs_container_of(node, ucp_match_node_t, node)->desc : NULL;
    }

    ucs_list_for_each (desc, &unexpected->list, link) {
        if (desc->ep == ep && ucp_match_request_of(desc) == request) {
            return desc;
        }
    }
    return NULL;
}

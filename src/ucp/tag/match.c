/* The posted receives and their index; see match.h. */
#include <ucp/tag/match.h>

void ucp_match_init(ucp_matcher_t *matcher, size_t *index_bytes)
{
    *matcher = (ucp_matcher_t){.unexpected.index_bytes = index_bytes};
    ucs_list_head_init(&matcher->posted.list);
    ucs_list_head_init(&matcher->posted.others);
    ucs_hash_init(&matcher->posted.index);
}

void ucp_match_cleanup(ucp_matcher_t *matcher)
{
    ucs_hash_cleanup(&matcher->posted.index);
}

/* Whether receives with this mask go into the hash table. Adds the mask if there is room. */
static bool ucp_match_take_mask(ucp_posted_t *posted, ucp_tag_t mask)
{
    for (unsigned i = 0; i < posted->mask_count; i++) {
        if (posted->masks[i] == mask) {
            return true;
        }
    }
    if (!ucp_match_may_index(posted->mask_count, mask)) {
        return false;
    }
    posted->masks[posted->mask_count++] = mask;
    return true;
}

void ucp_match_index_posted(ucp_matcher_t *matcher, ucp_match_entry_t *entry)
{
    ucp_posted_t *posted = &matcher->posted;

    entry->sequence = posted->next_sequence++;
    entry->is_hashed = ucp_match_take_mask(posted, entry->mask);
    if (entry->is_hashed) {
        ucs_hash_add(&posted->index, &entry->node, entry->mask, entry->tag & entry->mask);
    } else {
        ucs_list_add_tail(&posted->others, &entry->node.link);
    }
}

void ucp_match_remove_posted(ucp_matcher_t *matcher, ucp_match_entry_t *entry)
{
    ucp_posted_t *posted = &matcher->posted;

    if (posted->mask_count > 0 && entry->is_hashed) {
        ucs_hash_remove(&posted->index, &entry->node);
    } else if (posted->mask_count > 0) {
        ucs_list_del(&entry->node.link);
    }
    ucs_list_del(&entry->link);
    if (ucs_list_is_empty(&posted->list)) {
        posted->mask_count = 0;
    }
}

static ucp_match_entry_t *ucp_match_look_up_posted(ucp_posted_t *posted, ucp_tag_t tag)
{
    ucp_match_entry_t *entry, *oldest = NULL;

    for (unsigned i = 0; i < posted->mask_count; i++) {
        ucs_hash_node_t *node =
            ucs_hash_find(&posted->index, posted->masks[i], tag & posted->masks[i]);
        entry = node != NULL ? ucs_container_of(node, ucp_match_entry_t, node) : NULL;
        if (entry != NULL && (oldest == NULL || entry->sequence < oldest->sequence)) {
            oldest = entry;
        }
    }
    ucs_list_for_each (entry, &posted->others, node.link) {
        if (oldest != NULL && entry->sequence > oldest->sequence) {
            break;
        }
        if (ucp_tags_match(tag, entry->tag, entry->mask)) {
            return entry;
        }
    }
    return oldest;
}

ucp_match_entry_t *ucp_match_search_posted(ucp_matcher_t *matcher, ucp_tag_t tag)
{
    ucp_posted_t *posted = &matcher->posted;
    ucp_match_entry_t *entry;

    /* The index costs a lookup for each mask, so a list that is short beside that is walked. */
    size_t steps_left = UCP_MATCH_SHORT_WALK;
    if (posted->index.count < 2 * steps_left * posted->mask_count) {
        steps_left *= 2UL * posted->mask_count;
    }
    ucs_list_for_each (entry, &posted->list, link) {
        if (ucp_tags_match(tag, entry->tag, entry->mask)) {
            return entry;
        }
        if (--steps_left == 0) {
            break;
        }
    }
    if (steps_left > 0) {
        return NULL;
    }

    if (posted->mask_count == 0) {
        ucs_list_for_each (entry, &posted->list, link) {
            ucp_match_index_posted(matcher, entry);
        }
    }
    return ucp_match_look_up_posted(posted, tag);
}

/*
 * The messages that no receive has matched yet: an array of their tags, oldest first.
 *
 * Taking a message leaves a hole, and the array is compacted when holes are the majority. A search
 * that does not end within a few slots leaves an index behind for its mask: a hash table of the
 * slots that it has passed. So each message is passed once for each mask, and adding or taking one
 * touches no index. A slot takes 16 bytes, and 8 more in each index.
 */
#pragma once

#include <ucp/proto/desc.h>

typedef struct {
    ucp_tag_t tag;
    ucp_recv_desc_t *desc; /* NULL in a hole */
} ucp_unexpected_slot_t;

typedef struct {
    uint32_t count; /* of messages */
    uint32_t first; /* the oldest message's slot */
    uint32_t end;
    uint32_t capacity;
    ucp_unexpected_slot_t *slots;
    struct ucp_unexpected_index *indexes;
    size_t *index_bytes; /* where their size is counted */
} ucp_unexpected_t;

/* Moves every message to a list, and frees the rest. */
void ucp_unexpected_release(ucp_unexpected_t *queue, ucs_list_link_t *list);

/* Returns false when memory has run out. */
bool ucp_unexpected_add(ucp_unexpected_t *queue, ucp_recv_desc_t *desc);
void ucp_unexpected_remove(ucp_unexpected_t *queue, const ucp_recv_desc_t *desc);

/* The oldest message that a receive would match, or NULL. It stays where it is. */
ucp_recv_desc_t *ucp_unexpected_find(ucp_unexpected_t *queue, ucp_tag_t tag, ucp_tag_t mask);

/* The RTS of a sender's request, or NULL. */
ucp_recv_desc_t *ucp_unexpected_find_rts(ucp_unexpected_t *queue, ucp_ep_h ep, uint64_t request);

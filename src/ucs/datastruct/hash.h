/*
 * An intrusive hash table from a pair of words to nodes. Nodes with equal keys are found oldest
 * first. Adding cannot fail: without memory to grow, the table only gets slower.
 * The caller serialises access, and does not move an initialised table.
 */
#pragma once

#include <ucs/datastruct/list.h>

#include <stddef.h>
#include <stdint.h>

typedef struct {
    ucs_list_link_t link;
    uint64_t key[2];
} ucs_hash_node_t;

typedef struct {
    ucs_list_link_t *buckets;
    size_t mask; /* buckets - 1 */
    size_t count;
    ucs_list_link_t first_bucket;
} ucs_hash_t;

/*
 * Tags may differ in only a few bits, high or low, so every input bit must affect the whole hash.
 */
static inline uint32_t ucs_hash_words(uint64_t word0, uint64_t word1)
{
    const uint64_t golden = 0x9e3779b97f4a7c15;
    unsigned __int128 product = (unsigned __int128)(word0 * golden ^ word1) * golden;
    uint64_t folded = (uint64_t)(product >> 64) ^ (uint64_t)product;
    return folded * golden >> 32;
}

void ucs_hash_init(ucs_hash_t *hash);

/* Forgets the nodes, which belong to the caller. The table is then empty, and can be used. */
void ucs_hash_cleanup(ucs_hash_t *hash);

/* ucs_hash_cleanup() that also frees the nodes. Each must be the start of a block from malloc(). */
void ucs_hash_free_nodes(ucs_hash_t *hash);

void ucs_hash_add(ucs_hash_t *hash, ucs_hash_node_t *node, uint64_t key0, uint64_t key1);
void ucs_hash_remove(ucs_hash_t *hash, ucs_hash_node_t *node);
ucs_hash_node_t *ucs_hash_find(const ucs_hash_t *hash, uint64_t key0, uint64_t key1);

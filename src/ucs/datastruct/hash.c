#include <ucs/datastruct/hash.h>

#include <ucs/sys/compiler.h>

#include <stdlib.h>

static ucs_list_link_t *ucs_hash_bucket(const ucs_hash_t *hash, uint64_t key0, uint64_t key1)
{
    return &hash->buckets[ucs_hash_words(key0, key1) & hash->mask];
}

static void ucs_hash_link(ucs_hash_t *hash, ucs_hash_node_t *node)
{
    ucs_list_add_tail(ucs_hash_bucket(hash, node->key[0], node->key[1]), &node->link);
}

static void ucs_hash_grow(ucs_hash_t *hash)
{
    ucs_list_link_t *old = hash->buckets;
    size_t old_size = hash->mask + 1;
    size_t size = ucs_max(4 * old_size, 16UL);
    ucs_list_link_t *buckets = malloc(size * sizeof(*buckets));
    if (buckets == NULL) {
        return;
    }

    for (size_t i = 0; i < size; i++) {
        ucs_list_head_init(&buckets[i]);
    }
    hash->buckets = buckets;
    hash->mask = size - 1;
    for (size_t i = 0; i < old_size; i++) {
        ucs_hash_node_t *node, *next;
        ucs_list_for_each_safe (node, next, &old[i], link) {
            ucs_hash_link(hash, node);
        }
    }
    if (old != &hash->first_bucket) {
        free(old);
    }
}

void ucs_hash_init(ucs_hash_t *hash)
{
    *hash = (ucs_hash_t){.buckets = &hash->first_bucket};
    ucs_list_head_init(&hash->first_bucket);
}

void ucs_hash_cleanup(ucs_hash_t *hash)
{
    if (hash->buckets != &hash->first_bucket) {
        free(hash->buckets);
    }
    ucs_hash_init(hash);
}

void ucs_hash_free_nodes(ucs_hash_t *hash)
{
    for (size_t i = 0; i <= hash->mask; i++) {
        ucs_hash_node_t *node, *next;
        ucs_list_for_each_safe (node, next, &hash->buckets[i], link) {
            free(node);
        }
    }
    ucs_hash_cleanup(hash);
}

void ucs_hash_add(ucs_hash_t *hash, ucs_hash_node_t *node, uint64_t key0, uint64_t key1)
{
    if (hash->count++ > hash->mask) {
        ucs_hash_grow(hash);
    }
    node->key[0] = key0;
    node->key[1] = key1;
    ucs_hash_link(hash, node);
}

void ucs_hash_remove(ucs_hash_t *hash, ucs_hash_node_t *node)
{
    ucs_list_del(&node->link);
    hash->count--;
}

ucs_hash_node_t *ucs_hash_find(const ucs_hash_t *hash, uint64_t key0, uint64_t key1)
{
    ucs_list_link_t *bucket = ucs_hash_bucket(hash, key0, key1);
    ucs_hash_node_t *node;
    ucs_list_for_each (node, bucket, link) {
        if (node->key[0] == key0 && node->key[1] == key1) {
            return node;
        }
    }
    return NULL;
}

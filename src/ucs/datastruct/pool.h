/*
 * A pool of equal objects that grows by chunks and never shrinks. The caller serialises access.
 * A free object's first word links it to the next; its other bytes survive reuse.
 */
#pragma once

#include <ucs/sys/compiler.h>

#include <stdbool.h>
#include <stddef.h>

/* Runs once for each object: when its chunk is made, or when the pool is cleaned up. */
typedef void (*ucs_pool_visitor_t)(void *object, void *arg);

typedef struct ucs_pool {
    void *free;
    struct ucs_pool_chunk *chunks;
    size_t object_size;
    ucs_pool_visitor_t on_create; /* may be NULL */
    void *arg;
} ucs_pool_t;

void ucs_pool_init(ucs_pool_t *pool, size_t object_size, ucs_pool_visitor_t on_create, void *arg);

/* Frees every object, in use or not. on_destroy may be NULL. */
void ucs_pool_cleanup(ucs_pool_t *pool, ucs_pool_visitor_t on_destroy);

bool ucs_pool_grow(ucs_pool_t *pool);

/* Returns NULL when memory has run out. */
UCS_INLINE void *ucs_pool_get(ucs_pool_t *pool)
{
    if (ucs_unlikely(pool->free == NULL) && !ucs_pool_grow(pool)) {
        return NULL;
    }
    void *object = pool->free;
    pool->free = *(void **)object;
    return object;
}

UCS_INLINE void ucs_pool_put(ucs_pool_t *pool, void *object)
{
    *(void **)object = pool->free;
    pool->free = object;
}

#include <ucs/datastruct/pool.h>
#include <ucs/debug/log.h>

#include <stdlib.h>

/* Chunks double in size, so that a small user stays small and a large one has few chunks. */
#define UCS_POOL_FIRST_CHUNK_OBJECTS 16
#define UCS_POOL_MAX_CHUNK_OBJECTS   4096

typedef struct ucs_pool_chunk {
    struct ucs_pool_chunk *next;
    size_t count;
    _Alignas(UCS_CACHE_LINE) char objects[];
} ucs_pool_chunk_t;

void ucs_pool_init(ucs_pool_t *pool, size_t object_size, ucs_pool_visitor_t on_create, void *arg)
{
    *pool = (ucs_pool_t){.object_size = ucs_align_up(object_size, UCS_CACHE_LINE),
                         .on_create = on_create,
                         .arg = arg};
}

void ucs_pool_cleanup(ucs_pool_t *pool, ucs_pool_visitor_t on_destroy)
{
    while (pool->chunks != NULL) {
        ucs_pool_chunk_t *chunk = pool->chunks;
        for (size_t i = 0; on_destroy != NULL && i < chunk->count; i++) {
            on_destroy(chunk->objects + i * pool->object_size, pool->arg);
        }
        pool->chunks = chunk->next;
        free(chunk);
    }
    pool->free = NULL;
}

bool ucs_pool_grow(ucs_pool_t *pool)
{
    size_t count = UCS_POOL_FIRST_CHUNK_OBJECTS;
    if (pool->chunks != NULL) {
        count = ucs_min(2 * pool->chunks->count, (size_t)UCS_POOL_MAX_CHUNK_OBJECTS);
    }

    ucs_pool_chunk_t *chunk =
        aligned_alloc(UCS_CACHE_LINE, sizeof(*chunk) + count * pool->object_size);
    if (chunk == NULL) {
        ucs_error("no memory for %zu more objects of %zu bytes", count, pool->object_size);
        return false;
    }

    chunk->next = pool->chunks;
    chunk->count = count;
    pool->chunks = chunk;
    while (count-- > 0) {
        void *object = chunk->objects + count * pool->object_size;
        if (pool->on_create != NULL) {
            pool->on_create(object, pool->arg);
        }
        ucs_pool_put(pool, object);
    }
    return true;
}

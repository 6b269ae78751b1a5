/*
 * A growing pool of equal objects, for outside libraries. The caller serialises access to a pool.
 */
#ifndef UCS_DATASTRUCT_MPOOL_H
#define UCS_DATASTRUCT_MPOOL_H

#include <ucs/type/status.h>

BEGIN_C_DECLS

typedef struct ucs_mpool ucs_mpool_t;
struct ucs_string_buffer;

/* The word just before each object. */
typedef union ucs_mpool_elem {
    union ucs_mpool_elem *next; /* while it is free */
    ucs_mpool_t *mpool;         /* while it is in use */
} ucs_mpool_elem_t;

/* The start of each allocation. */
typedef struct ucs_mpool_chunk {
    struct ucs_mpool_chunk *next;
    void *elems;
    unsigned num_elems;
} ucs_mpool_chunk_t;

typedef struct ucs_mpool_ops {
    /* May allocate more than was asked for, and then updates `size_p`. */
    ucs_status_t (*chunk_alloc)(ucs_mpool_t *mp, size_t *size_p, void **chunk_p);
    void (*chunk_release)(ucs_mpool_t *mp, void *chunk);
    /* Optional. They run once in the life of an object, not for each use. */
    void (*obj_init)(ucs_mpool_t *mp, void *obj, void *chunk);
    void (*obj_cleanup)(ucs_mpool_t *mp, void *obj);
    /* Never called. */
    void (*obj_str)(ucs_mpool_t *mp, void *obj, struct ucs_string_buffer *text);
} ucs_mpool_ops_t;

typedef struct ucs_mpool_params {
    size_t priv_size; /* bytes for the caller, just after the pool's `data` */
    size_t elem_size;
    size_t align_offset; /* the byte of each object that is aligned */
    size_t alignment;    /* a power of two */
    int malloc_safe;
    unsigned elems_per_chunk;
    size_t max_chunk_size;
    unsigned max_elems;
    double grow_factor;         /* from each chunk to the next; at least 1 */
    const ucs_mpool_ops_t *ops; /* must outlive the pool */
    const char *name;
} ucs_mpool_params_t;

typedef struct ucs_mpool_data {
    size_t elem_size; /* this and the offset count the word before the object */
    size_t alignment;
    size_t align_offset;
    double grow_factor;
    size_t max_chunk_size;
    unsigned elems_per_chunk;
    unsigned quota; /* objects that may still be made */
    int malloc_safe;
    ucs_mpool_elem_t *tail;
    ucs_mpool_chunk_t *chunks;
    const ucs_mpool_ops_t *ops;
    char *name;
} ucs_mpool_data_t;

struct ucs_mpool {
    ucs_mpool_elem_t *freelist;
    ucs_mpool_data_t *data;
};

/* Sets defaults for all but `elem_size` and `ops`. */
void ucs_mpool_params_reset(ucs_mpool_params_t *params);

/* Makes an empty pool, which grows by chunks as objects are taken. */
ucs_status_t ucs_mpool_init(const ucs_mpool_params_t *params, ucs_mpool_t *mp);

/* Frees every chunk. With `leak_check`, warns if objects were still in use. */
void ucs_mpool_cleanup(ucs_mpool_t *mp, int leak_check);

/* Returns NULL if the pool has reached its limit, or memory has run out. */
void *ucs_mpool_get(ucs_mpool_t *mp);
void ucs_mpool_put(void *obj);

/* A chunk allocator that uses huge pages for large chunks, if the system has some spare. */
ucs_status_t ucs_mpool_hugetlb_malloc(ucs_mpool_t *mp, size_t *size_p, void **chunk_p);
void ucs_mpool_hugetlb_free(ucs_mpool_t *mp, void *chunk);

END_C_DECLS

#endif

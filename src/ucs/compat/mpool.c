/* The object pool of mpool.h: a stack of free objects over a list of chunks. */
#include <ucs/datastruct/mpool.h>
#include <ucs/debug/log.h>
#include <ucs/sys/compiler.h>

#include <limits.h>
#include <linux/mman.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define UCS_HUGE_PAGE (2ul << 20)

void ucs_mpool_params_reset(ucs_mpool_params_t *params)
{
    *params = (ucs_mpool_params_t){.alignment = UCS_CACHE_LINE,
                                   .elems_per_chunk = 128,
                                   .max_chunk_size = 128ul << 20,
                                   .max_elems = UINT_MAX,
                                   .grow_factor = 1,
                                   .name = ""};
}

static size_t ucs_mpool_stride(const ucs_mpool_data_t *data)
{
    return ucs_align_up(data->elem_size, data->alignment);
}

/* The most that a chunk spends on its header and on aligning its first object. */
static size_t ucs_mpool_overhead(const ucs_mpool_data_t *data)
{
    return sizeof(ucs_mpool_chunk_t) + data->alignment;
}

static bool ucs_mpool_params_are_valid(const ucs_mpool_params_t *params)
{
    return params->elem_size > 0 && params->elem_size <= UINT_MAX &&
           ucs_is_pow2(params->alignment) && params->alignment <= UINT_MAX &&
           params->align_offset <= params->elem_size && params->elems_per_chunk > 0 &&
           params->max_elems >= params->elems_per_chunk && params->grow_factor >= 1 &&
           params->priv_size <= UINT_MAX && params->ops != NULL &&
           params->ops->chunk_alloc != NULL && params->ops->chunk_release != NULL;
}

ucs_status_t ucs_mpool_init(const ucs_mpool_params_t *params, ucs_mpool_t *mp)
{
    const char *name = params->name != NULL ? params->name : "";
    ucs_mpool_data_t data = {.elem_size = sizeof(ucs_mpool_elem_t) + params->elem_size,
                             .alignment = ucs_max(params->alignment, sizeof(ucs_mpool_elem_t)),
                             .align_offset = sizeof(ucs_mpool_elem_t) + params->align_offset,
                             .grow_factor = params->grow_factor,
                             .max_chunk_size = params->max_chunk_size,
                             .elems_per_chunk = params->elems_per_chunk,
                             .quota = params->max_elems,
                             .malloc_safe = params->malloc_safe,
                             .ops = params->ops};

    if (!ucs_mpool_params_are_valid(params) ||
        data.max_chunk_size < ucs_mpool_overhead(&data) + ucs_mpool_stride(&data)) {
        ucs_error("memory pool '%s' has invalid parameters", name);
        return UCS_ERR_INVALID_PARAM;
    }

    *mp = (ucs_mpool_t){NULL, malloc(sizeof(data) + params->priv_size + strlen(name) + 1)};
    if (mp->data == NULL) {
        ucs_error("out of memory for memory pool '%s'", name);
        return UCS_ERR_NO_MEMORY;
    }
    data.name = strcpy((char *)(mp->data + 1) + params->priv_size, name);
    *mp->data = data;
    return UCS_OK;
}

void ucs_mpool_cleanup(ucs_mpool_t *mp, int leak_check)
{
    ucs_mpool_data_t *data = mp->data;
    size_t in_use = 0;

    for (const ucs_mpool_chunk_t *chunk = data->chunks; chunk != NULL; chunk = chunk->next) {
        in_use += chunk->num_elems;
    }
    for (ucs_mpool_elem_t *elem = mp->freelist; elem != NULL; elem = elem->next, in_use--) {
        if (data->ops->obj_cleanup != NULL) {
            data->ops->obj_cleanup(mp, elem + 1);
        }
    }
    if (leak_check && in_use > 0) {
        ucs_warn("%zu objects were not returned to memory pool '%s'", in_use, data->name);
    }

    while (data->chunks != NULL) {
        ucs_mpool_chunk_t *chunk = data->chunks;

        data->chunks = chunk->next;
        data->ops->chunk_release(mp, chunk);
    }
    free(data);
}

static UCS_COLD void ucs_mpool_add_chunk(ucs_mpool_t *mp)
{
    ucs_mpool_data_t *data = mp->data;
    size_t stride = ucs_mpool_stride(data), overhead = ucs_mpool_overhead(data);
    size_t most = ucs_min((data->max_chunk_size - overhead) / stride, (size_t)data->quota);
    size_t size = overhead + ucs_min(most, (size_t)data->elems_per_chunk) * stride;
    void *memory;

    if (most == 0) {
        return;
    }

    ucs_status_t status = data->ops->chunk_alloc(mp, &size, &memory);
    if (status != UCS_OK) {
        ucs_error("cannot grow memory pool '%s': %s", data->name, ucs_status_string(status));
        return;
    }

    ucs_mpool_chunk_t *chunk = memory;
    uintptr_t first = ucs_align_up((uintptr_t)(chunk + 1) + data->align_offset, data->alignment) -
                      data->align_offset;
    *chunk = (ucs_mpool_chunk_t){data->chunks, (void *)first,
                                 ucs_min((size - overhead) / stride, (size_t)data->quota)};
    data->chunks = chunk;
    data->quota -= chunk->num_elems;
    data->elems_per_chunk = ucs_min(data->elems_per_chunk * data->grow_factor, (double)UINT_MAX);

    for (unsigned i = chunk->num_elems; i-- > 0;) {
        ucs_mpool_elem_t *elem = UCS_PTR_BYTE_OFFSET(first, i * stride);

        if (data->ops->obj_init != NULL) {
            data->ops->obj_init(mp, elem + 1, chunk);
        }
        elem->next = mp->freelist;
        mp->freelist = elem;
    }
}

void *ucs_mpool_get(ucs_mpool_t *mp)
{
    if (ucs_unlikely(mp->freelist == NULL)) {
        ucs_mpool_add_chunk(mp);
        if (mp->freelist == NULL) {
            return NULL;
        }
    }

    ucs_mpool_elem_t *elem = mp->freelist;
    mp->freelist = elem->next;
    elem->mpool = mp;
    return elem + 1;
}

void ucs_mpool_put(void *obj)
{
    ucs_mpool_elem_t *elem = (ucs_mpool_elem_t *)obj - 1;
    ucs_mpool_t *mp = elem->mpool;

    elem->next = mp->freelist;
    mp->freelist = elem;
}

/* The header in front of each chunk from ucs_mpool_hugetlb_malloc(). */
typedef struct {
    _Alignas(max_align_t) size_t mapped_size; /* 0 if it came from malloc */
} ucs_mpool_origin_t;

ucs_status_t ucs_mpool_hugetlb_malloc(ucs_mpool_t *mp, size_t *size_p, void **chunk_p)
{
    size_t size = sizeof(ucs_mpool_origin_t) + *size_p, rounded = ucs_align_up(size, UCS_HUGE_PAGE);
    ucs_mpool_origin_t *origin = MAP_FAILED;

    if (size >= UCS_HUGE_PAGE / 2) {
        origin = mmap(NULL, rounded, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | MAP_HUGE_2MB, -1, 0);
    }
    if (origin != MAP_FAILED) {
        origin->mapped_size = rounded;
        *size_p = rounded - sizeof(*origin);
    } else if ((origin = malloc(size)) != NULL) {
        origin->mapped_size = 0;
    } else {
        return UCS_ERR_NO_MEMORY;
    }
    *chunk_p = origin + 1;
    return UCS_OK;
}

void ucs_mpool_hugetlb_free(ucs_mpool_t *mp, void *chunk)
{
    ucs_mpool_origin_t *origin = (ucs_mpool_origin_t *)chunk - 1;

    if (origin->mapped_size != 0) {
        munmap(origin, origin->mapped_size);
    } else {
        free(origin);
    }
}

/* Protection domains and memory regions, and every access that the adapter makes through a key. */
#include "memory.h"
#include "command.h"
#include "gpu.h"

#include <stdio.h>

#define KNOWN_RIGHTS                                                                               \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |                   \
     IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND | IBV_ACCESS_HUGETLB |                          \
     IBV_ACCESS_OPTIONAL_RANGE)

struct model_mr {
    struct model_object object;
    struct model_object *pd;
    uint8_t *start;
    uint64_t address; /* of the start, as WQEs give it */
    uint64_t length;
    unsigned rights;
    bool is_on_gpu;
};

static uint32_t key_of(const struct model_mr *mr)
{
    return mr->object.id << 8 | (mr->object.id * 37 & 0xff);
}

/* Whether the kernel could pin the range. Unlike pinning, this leaves untouched pages unbacked. */
bool model_memory_is_mapped(uint64_t start, uint64_t length, bool writable)
{
    const uint64_t end = start + length;
    FILE *maps = end > start ? fopen("/proc/self/maps", "re") : NULL;
    char *line = NULL;
    size_t capacity = 0;

    if (maps == NULL) {
        return end > start; /* with no descriptor to spare, trust the client */
    }

    while (start < end && getline(&line, &capacity, maps) > 0) {
        char *rest;
        uint64_t low = strtoull(line, &rest, 16);
        uint64_t high = strtoull(rest + 1, &rest, 16);
        if (high <= start) {
            continue;
        }
        if (low > start || rest[1] != 'r' || (writable && rest[2] != 'w')) {
            break;
        }
        start = high;
    }

    free(line);
    fclose(maps);
    return start >= end;
}

int model_alloc_pd(const struct model_command *command)
{
    struct model_object *pd = model_object_new(command->context, MODEL_PD, sizeof(*pd));

    if (pd == NULL) {
        return ENOMEM;
    }

    ((struct ib_uverbs_alloc_pd_resp *)command->response)->pd_handle = pd->id;
    memcpy(command->driver_response, &(struct mlx5_ib_alloc_pd_resp){pd->id}, sizeof(pd->id));
    return 0;
}

int model_dealloc_pd(const struct model_command *command)
{
    const struct ib_uverbs_dealloc_pd *request = command->request;
    struct model_object *pd = model_object_owned(command->context, MODEL_PD, request->pd_handle);

    if (pd == NULL) {
        return EINVAL;
    }
    if (pd->users != 0) {
        return EBUSY;
    }

    model_object_free(pd);
    return 0;
}

static bool exceeds_pin_limit(uint64_t length)
{
    const uint64_t limit = model_setting("MLX5_MODEL_PIN_LIMIT", UINT64_MAX);

    if (limit == UINT64_MAX) {
        return false;
    }

    MODEL_FOR_EACH (model_mr, mr, MODEL_MR) {
        length += mr->length;
    }
    return length > limit;
}

static int check_region(const struct ib_uverbs_reg_mr *request)
{
    const unsigned rights = request->access_flags;
    const bool writable = rights & IBV_ACCESS_LOCAL_WRITE;

    if (rights & IBV_ACCESS_ON_DEMAND) {
        return EOPNOTSUPP;
    }
    if ((rights & ~KNOWN_RIGHTS) || request->length == 0 ||
        (request->start ^ request->hca_va) % sysconf(_SC_PAGESIZE) != 0 ||
        (!writable && (rights & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)))) {
        return EINVAL;
    }
    if (exceeds_pin_limit(request->length)) {
        return ENOMEM;
    }
    return model_memory_is_mapped(request->start, request->length, writable) ? 0 : EFAULT;
}

int model_mr_create(struct model_context *context, const struct ib_uverbs_reg_mr *request,
                    struct ib_uverbs_reg_mr_resp *response, bool is_dmabuf)
{
    struct model_object *pd = model_object_owned(context, MODEL_PD, request->pd_handle);
    int error = pd == NULL ? EINVAL : check_region(request);
    uint8_t *start = (uint8_t *)request->start;

    const bool is_on_gpu = error == EFAULT && (is_dmabuf || model_setting("MLX5_MODEL_PEERMEM", 0));
    if (is_on_gpu) {
        error = model_gpu_pin(context->device, request->start, request->length, &start);
    }
    if (error != 0) {
        return error;
    }

    struct model_mr *mr = model_object_new(context, MODEL_MR, sizeof(*mr));
    if (mr == NULL) {
        if (is_on_gpu) {
            model_gpu_unpin(start);
        }
        return ENOMEM;
    }

    mr->pd = pd;
    mr->start = start;
    mr->is_on_gpu = is_on_gpu;
    mr->address = request->hca_va;
    mr->length = request->length;
    mr->rights = request->access_flags;
    pd->users++;
    model_count(pd, MLX5_MODEL_REGISTRATION, 1);
    model_count(pd, MLX5_MODEL_GPU_REGISTRATION, is_on_gpu);
    model_count(pd, MLX5_MODEL_DMABUF_REGISTRATION, is_dmabuf);
    model_count(pd, MLX5_MODEL_RELAXED_REGISTRATION, !!(mr->rights & IBV_ACCESS_RELAXED_ORDERING));

    response->mr_handle = mr->object.id;
    response->lkey = response->rkey = key_of(mr);
    return 0;
}

int model_reg_mr(const struct model_command *command)
{
    return model_mr_create(command->context, command->request, command->response, false);
}

void model_mr_free(struct model_object *object)
{
    const struct model_mr *mr = (struct model_mr *)object;

    model_landing_push_all(object->context->device);
    if (mr->is_on_gpu) {
        model_gpu_unpin(mr->start);
    }
    mr->pd->users--;
    model_object_free(object);
}

int model_dereg_mr(const struct model_command *command)
{
    const struct ib_uverbs_dereg_mr *request = command->request;
    struct model_object *mr = model_object_owned(command->context, MODEL_MR, request->mr_handle);

    if (mr == NULL) {
        return EINVAL;
    }

    model_mr_free(mr);
    return 0;
}

const char *model_pieces_add_keyed(struct model_pieces *pieces, const struct model_object *pd,
                                   uint32_t key, uint64_t address, uint32_t length, unsigned rights)
{
    const struct model_mr *mr = model_object_find(MODEL_MR, key >> 8);

    if (mr == NULL || key_of(mr) != key) {
        return "no region has this key";
    }
    if (mr->pd != pd) {
        return "the key belongs to another protection domain";
    }

    uint64_t offset = address - mr->address;
    if (offset > mr->length || length > mr->length - offset) {
        return "the range is outside its region";
    }
    if (rights & ~mr->rights) {
        return "the region lacks the access right";
    }

    model_pieces_add(pieces, mr->start + offset, length);
    return NULL;
}

/* Programs poll the end of a buffer, so that goes last, and as one store if it is a whole word. */
static void store_end_last(uint8_t *to, const uint8_t *from, uint32_t length)
{
    union {
        uint64_t u64;
        uint32_t u32;
        uint8_t u8;
    } end;
    uint32_t size = sizeof(end.u64);

    while (size > length || (uintptr_t)(to + length) % size != 0) {
        size = size == sizeof(end.u64) ? sizeof(end.u32) : sizeof(end.u8);
    }

    length -= size;
    memcpy(to, from, length);
    memcpy(&end, from + length, size);
    if (size == sizeof(end.u64)) {
        __atomic_store_n((uint64_t *)(to + length), end.u64, __ATOMIC_RELEASE);
    } else if (size == sizeof(end.u32)) {
        __atomic_store_n((uint32_t *)(to + length), end.u32, __ATOMIC_RELEASE);
    } else {
        __atomic_store_n(to + length, end.u8, __ATOMIC_RELEASE);
    }
}

static void transfer(const struct model_pieces *pieces, uint32_t offset, uint8_t *data,
                     uint32_t length, bool to_pieces)
{
    for (unsigned i = 0; i < pieces->count && length != 0; i++) {
        if (offset >= pieces->piece[i].length) {
            offset -= pieces->piece[i].length;
            continue;
        }

        uint32_t part = model_min(length, pieces->piece[i].length - offset);
        uint8_t *place = pieces->piece[i].start + offset;
        if (!to_pieces) {
            model_gpu_note_read(place, part);
            memcpy(data, place, part);
        } else if (!model_gpu_hold_write(place, data, part)) {
            store_end_last(place, data, part);
        }
        offset = 0;
        data += part;
        length -= part;
    }
}

void model_pieces_read(const struct model_pieces *pieces, uint32_t offset, uint8_t *data,
                       uint32_t length)
{
    transfer(pieces, offset, data, length, false);
}

void model_pieces_write(const struct model_pieces *pieces, uint32_t offset, const uint8_t *data,
                        uint32_t length)
{
    transfer(pieces, offset, (uint8_t *)data, length, true);
}

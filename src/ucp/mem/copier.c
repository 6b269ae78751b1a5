#include <ucp/mem/copier.h>

#include <ucp/mem/region.h>

#include <ucs/debug/log.h>

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Pinned memory is given out in multiples of this. */
#define UCP_ZONE_UNIT 512

/* A copy this long gets a mark of its own. Shorter ones share one, at the next progress call. */
#define UCP_COPY_MARKED_SIZE (128 * 1024UL)

/* Nothing slows a peer's puts down. If the GPU falls this far behind them, we wait for it. */
#define UCP_COPY_MAX_WAITING (256UL << 20)

/* A part of a queue's pinned memory. */
typedef struct {
    char *start;
    bool *is_used; /* for each unit */
    size_t units, free_units;
    size_t next; /* where the next search starts */
} ucp_zone_t;

typedef struct ucp_copy_queue {
    ucs_list_link_t link;
    ucp_copier_t *copier;
    const uct_accel_t *accel;
    uint64_t id;
    uct_accel_queue_h handle;
    ucp_zone_t buffers, reserve;
    ucs_list_link_t waiting; /* posted copies, of which the first needs room in the reserve */
    ucs_list_link_t running;
    size_t copies; /* that exist */
    size_t waiting_bytes;
    unsigned marks;
    bool is_armed; /* a wake-up is behind the last running copy */
    bool is_used[];
} ucp_copy_queue_t;

static size_t ucp_zone_units(size_t length)
{
    return (length + UCP_ZONE_UNIT - 1) / UCP_ZONE_UNIT;
}

/* Returns NULL if no run of free units is long enough. */
static char *ucp_zone_take(ucp_zone_t *zone, size_t length)
{
    const size_t count = ucp_zone_units(length);
    size_t at = zone->free_units == zone->units ? 0 : zone->next;

    for (unsigned laps = 0; laps < 2 && count <= zone->free_units;) {
        const bool *used =
            at + count <= zone->units ? memrchr(zone->is_used + at, true, count) : NULL;
        if (used != NULL) {
            at = used - zone->is_used + 1;
        } else if (at + count > zone->units) {
            at = 0;
            laps++;
        } else {
            memset(zone->is_used + at, true, count);
            zone->free_units -= count;
            zone->next = at + count;
            return zone->start + at * UCP_ZONE_UNIT;
        }
    }
    return NULL;
}

static bool ucp_zone_has(const ucp_zone_t *zone, const char *bytes)
{
    return (uintptr_t)bytes - (uintptr_t)zone->start < zone->units * UCP_ZONE_UNIT;
}

static void ucp_zone_give(ucp_zone_t *zone, const char *bytes, size_t length)
{
    memset(zone->is_used + (bytes - zone->start) / UCP_ZONE_UNIT, false, ucp_zone_units(length));
    zone->free_units += ucp_zone_units(length);
}

void ucp_copier_init(ucp_copier_t *copier, size_t pinned_size)
{
    *copier = (ucp_copier_t){.pinned_size = pinned_size};
    ucs_list_head_init(&copier->queues);
    ucs_list_head_init(&copier->ended);
    ucs_pool_init(&copier->copies, sizeof(ucp_copy_t), NULL, NULL);
}

static void ucp_copy_queue_close(ucp_copy_queue_t *queue)
{
    queue->accel->queue_close(queue->handle);
    munmap(queue->buffers.start, queue->copier->pinned_size);
    ucs_list_del(&queue->link);
    free(queue);
}

void ucp_copier_cleanup(ucp_copier_t *copier)
{
    ucp_copy_queue_t *queue, *next;

    ucs_list_for_each_safe (queue, next, &copier->queues, link) {
        ucp_copy_queue_close(queue);
    }
    ucs_pool_cleanup(&copier->copies, NULL);
}

static ucs_status_t ucp_copy_queue_open(ucp_copier_t *copier, const uct_accel_t *accel,
                                        const void *buffer, uint64_t id, ucp_copy_queue_t **queue_p)
{
    const size_t size = copier->pinned_size, units = size / UCP_ZONE_UNIT, reserved = units / 4;
    ucp_copy_queue_t *queue = calloc(1, sizeof(*queue) + units);
    char *pinned = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    ucs_status_t status = queue != NULL && pinned != MAP_FAILED
                              ? accel->queue_open(buffer, pinned, size, &queue->handle)
                              : ucs_no_memory("copies of GPU memory");
    if (queue == NULL || status != UCS_OK) {
        if (pinned != MAP_FAILED) {
            munmap(pinned, size);
        }
        free(queue);
        return status ?: UCS_ERR_NO_MEMORY;
    }

    const size_t rest = units - reserved;
    queue->copier = copier;
    queue->accel = accel;
    queue->id = id;
    queue->buffers = (ucp_zone_t){pinned, queue->is_used, rest, rest, 0};
    queue->reserve =
        (ucp_zone_t){pinned + rest * UCP_ZONE_UNIT, queue->is_used + rest, reserved, reserved, 0};
    ucs_list_head_init(&queue->waiting);
    ucs_list_head_init(&queue->running);
    ucs_list_add_tail(&copier->queues, &queue->link);
    *queue_p = queue;
    return UCS_OK;
}

/* Finds or opens the queue for the data's next byte. */
static ucs_status_t ucp_copier_queue(ucp_copier_t *copier, ucp_data_t data,
                                     ucp_copy_queue_t **queue_p)
{
    const uct_accel_t *accel = uct_ext_accel(data.memory_type);
    ucp_copy_queue_t *queue, *next;
    struct iovec first;
    uint64_t id;

    ucp_data_take_buffers(&data, &first, 1, 1);
    ucs_status_t status = accel->queue_id(first.iov_base, &id);
    if (status != UCS_OK) {
        return status;
    }
    ucs_list_for_each (queue, &copier->queues, link) {
        if (queue->id == id && queue->accel == accel) {
            *queue_p = queue;
            return UCS_OK;
        }
    }

    /* A program that resets its GPU again and again would otherwise pile them up. */
    ucs_list_for_each_safe (queue, next, &copier->queues, link) {
        if (queue->copies == 0 && queue->accel->queue_is_lost(queue->handle)) {
            ucp_copy_queue_close(queue);
        }
    }
    return ucp_copy_queue_open(copier, accel, first.iov_base, id, queue_p);
}

static ucs_status_t ucp_copy_alloc(ucp_copier_t *copier, const ucp_data_t *data, size_t length,
                                   ucp_copy_direction_t direction, ucp_copy_t **copy_p)
{
    ucp_copy_queue_t *queue;

    ucs_status_t status = ucp_copier_queue(copier, *data, &queue);
    if (status != UCS_OK) {
        return status;
    }
    ucp_copy_t *copy = *copy_p = ucs_pool_get(&copier->copies);
    if (copy == NULL) {
        ucs_no_memory("a copy of GPU memory");
        return UCS_ERR_NO_MEMORY;
    }
    *copy = (ucp_copy_t){.queue = queue, .data = *data, .length = length, .direction = direction};
    queue->copies++;
    return UCS_OK;
}

ucs_status_t ucp_copy_new(ucp_copier_t *copier, const ucp_data_t *data, size_t length,
                          ucp_copy_direction_t direction, bool must_be_pinned, ucp_copy_t **copy_p)
{
    ucp_copy_t *copy;

    ucs_status_t status = ucp_copy_alloc(copier, data, length, direction, &copy);
    if (status != UCS_OK) {
        return status;
    }
    copy->room = length;
    copy->bytes = ucp_zone_take(&copy->queue->buffers, length);
    if (copy->bytes == NULL && (must_be_pinned || (copy->bytes = malloc(length)) == NULL)) {
        ucp_copy_free(copy);
        return must_be_pinned ? UCS_ERR_NO_RESOURCE : ucs_no_memory("a copy of GPU memory");
    }
    *copy_p = copy;
    return UCS_OK;
}

ucs_status_t ucp_copy_new_direct(ucp_copier_t *copier, const ucp_data_t *data,
                                 const uct_accel_key_t *key, uint64_t address,
                                 ucp_copy_direction_t direction, ucp_copy_t **copy_p)
{
    ucp_copy_t *copy;

    ucs_status_t status = ucp_copy_alloc(copier, data, data->length, direction, &copy);
    if (status != UCS_OK) {
        return status;
    }
    const ucp_copy_queue_t *queue = copy->queue;
    copy->key = *key;
    copy->bytes = queue->accel->map != NULL
                      ? queue->accel->map(queue->handle, key, address, copy->length, &copy->mapping)
                      : NULL;
    if (copy->bytes == NULL) {
        ucp_copy_free(copy);
        return UCS_ERR_UNREACHABLE;
    }
    *copy_p = copy;
    return UCS_OK;
}

void ucp_copy_free(ucp_copy_t *copy)
{
    ucp_copy_queue_t *queue = copy->queue;

    if (copy->comp != NULL) {
        ucs_list_del(&copy->link);
        copy->comp->count--;
        queue->copier->pending--;
    }
    if (ucp_zone_has(&queue->buffers, copy->bytes)) {
        ucp_zone_give(&queue->buffers, copy->bytes, copy->room);
    } else if (copy->room > 0) {
        free(copy->bytes);
    }
    queue->copies--;
    ucs_pool_put(&queue->copier->copies, copy);
}

static void ucp_copy_queue_mark(ucp_copy_queue_t *queue)
{
    ucp_copy_t *last = ucs_container_of(queue->running.prev, ucp_copy_t, link);

    if (!ucs_list_is_empty(&queue->running) && !last->is_marked &&
        queue->accel->post_mark(queue->handle)) {
        last->is_marked = true;
        queue->marks++;
    }
}

/* Gives each of the data's buffers to the GPU. */
static ucs_status_t ucp_copy_submit(const ucp_copy_t *copy)
{
    const ucp_copy_queue_t *queue = copy->queue;
    char *bytes = copy->bounce ?: copy->bytes;
    bool is_in = copy->direction == UCP_COPY_IN;
    ucp_data_t data = copy->data;
    ucs_status_t status = UCS_OK;
    struct iovec piece;

    for (size_t done = 0; done < copy->length && status == UCS_OK; done += piece.iov_len) {
        ucp_data_take_buffers(&data, &piece, 1, copy->length - done);
        void *dest = is_in ? piece.iov_base : bytes + done;
        const void *source = is_in ? bytes + done : piece.iov_base;
        status = copy->room > 0
                     ? queue->accel->post_copy(queue->handle, dest, source, piece.iov_len)
                     : queue->accel->post_mapped_copy(queue->handle, copy->mapping, &copy->key,
                                                      dest, source, piece.iov_len);
    }
    return status;
}

/* A region must still be mapped. Its unmap then waits for the GPU; see ucp_mem_unmap(). */
static ucs_status_t ucp_copy_start(const ucp_copy_t *copy)
{
    ucp_context_h owner = copy->data.region_owner;
    if (owner == NULL) {
        return ucp_copy_submit(copy);
    }

    __atomic_add_fetch(&owner->region_copies, 1, __ATOMIC_RELAXED);
    ucp_mem_h mem = ucp_data_ref_region(&copy->data, owner);
    ucs_status_t status = mem != NULL ? ucp_copy_submit(copy) : UCS_ERR_INVALID_ADDR;
    ucp_mem_unref(mem);
    return status;
}

/* Starts the waiting copies, in order. One that fails runs too, since a part of it may have begun.
 */
static void ucp_copy_queue_feed(ucp_copy_queue_t *queue)
{
    while (!ucs_list_is_empty(&queue->waiting)) {
        ucp_copy_t *copy = ucs_list_head(&queue->waiting, ucp_copy_t, link);

        if (copy->room > 0 && !ucp_zone_has(&queue->buffers, copy->bytes)) {
            copy->bounce = ucp_zone_take(&queue->reserve, copy->length);
            if (copy->bounce == NULL) {
                return;
            }
            if (copy->direction == UCP_COPY_IN) {
                memcpy(copy->bounce, copy->bytes, copy->length);
                free(copy->bytes);
                copy->bytes = NULL;
            }
        }
        queue->waiting_bytes -= copy->room;
        copy->status = ucp_copy_start(copy);
        ucs_list_del(&copy->link);
        ucs_list_add_tail(&queue->running, &copy->link);
        queue->is_armed = false;
        if (copy->length >= UCP_COPY_MARKED_SIZE) {
            ucp_copy_queue_mark(queue);
        }
    }
}

static void ucp_copy_end(ucp_copy_t *copy, ucs_status_t status)
{
    ucp_copy_queue_t *queue = copy->queue;

    copy->status = copy->status ?: status;
    if (copy->bounce != NULL) {
        if (copy->direction == UCP_COPY_OUT) {
            memcpy(copy->bytes, copy->bounce, copy->length);
        }
        ucp_zone_give(&queue->reserve, copy->bounce, copy->length);
    }
    if (copy->room == 0 && !queue->accel->unmap(copy->mapping, &copy->key) &&
        copy->direction == UCP_COPY_IN) {
        copy->status = copy->status ?: UCS_ERR_INVALID_ADDR;
    }
    if (copy->data.region_owner != NULL) {
        /* Pairs with the acquire in ucp_mem_unmap(). */
        __atomic_sub_fetch(&copy->data.region_owner->region_copies, 1, __ATOMIC_RELEASE);
    }
    copy->has_ended = true;
    ucs_list_add_tail(&queue->copier->ended, &copy->link);
}

static void ucp_copy_queue_poll(ucp_copy_queue_t *queue, bool must_wait)
{
    ucs_status_t status;

    ucp_copy_queue_mark(queue);
    while (queue->marks > 0 &&
           (status = queue->accel->take_mark(queue->handle, must_wait)) != UCS_INPROGRESS) {
        queue->marks--;
        for (bool is_last = false; !is_last;) {
            ucp_copy_t *copy = ucs_list_extract_head(&queue->running, ucp_copy_t, link);
            is_last = copy->is_marked;
            ucp_copy_end(copy, status);
        }
    }
    ucp_copy_queue_feed(queue);
}

void ucp_copy_post(ucp_copy_t *copy, uct_completion_t *comp)
{
    copy->comp = comp;
    comp->count++;
    copy->queue->copier->pending++;
    ucs_list_add_tail(&copy->queue->waiting, &copy->link);
    copy->queue->waiting_bytes += copy->room;
    ucp_copy_queue_feed(copy->queue);
    while (copy->queue->waiting_bytes > UCP_COPY_MAX_WAITING) {
        ucp_copy_queue_poll(copy->queue, true);
    }
}

bool ucp_copy_test(ucp_copy_t *copy)
{
    if (!copy->has_ended) {
        ucp_copy_queue_poll(copy->queue, false);
    }
    return copy->has_ended;
}

unsigned ucp_copier_progress(ucp_copier_t *copier, bool must_wait)
{
    ucp_copy_queue_t *queue;
    unsigned count = 0;

    ucs_list_for_each (queue, &copier->queues, link) {
        ucp_copy_queue_poll(queue, must_wait);
    }
    for (; !ucs_list_is_empty(&copier->ended); count++) {
        ucp_copy_t *copy = ucs_list_extract_head(&copier->ended, ucp_copy_t, link);
        uct_completion_t *comp = copy->comp;
        ucs_status_t status = copy->status;

        copy->comp = NULL;
        copier->pending--;
        if (copy->direction == UCP_COPY_IN || copy->room == 0) {
            ucp_copy_free(copy);
        }
        uct_completion_finish(comp, status);
    }
    return count;
}

bool ucp_copier_arm(ucp_copier_t *copier, int fd)
{
    ucp_copy_queue_t *queue;

    ucs_list_for_each (queue, &copier->queues, link) {
        if (ucs_list_is_empty(&queue->running)) {
            continue;
        }

        /* The mark goes first, so that it has been reached when the worker wakes. */
        ucp_copy_queue_mark(queue);
        if (!queue->is_armed &&
            ucs_container_of(queue->running.prev, ucp_copy_t, link)->is_marked) {
            queue->is_armed = queue->accel->post_wakeup(queue->handle, fd);
        }
        if (!queue->is_armed) {
            return false;
        }
    }
    return ucs_list_is_empty(&copier->ended);
}

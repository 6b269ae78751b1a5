#include <ucp/mem/device_atomic.h>

#include <ucp/mem/copier.h>

#include <pthread.h>
#include <string.h>

#define UCP_DEVICE_ATOMIC_PINNED_SIZE (64 * 1024UL)

static struct {
    pthread_mutex_t lock;
    bool is_open;
    ucp_copier_t copier;
    ucs_list_link_t operations; /* the first is in progress */
    ucp_copy_t *read;           /* its copy out, or NULL once the word has been read */
    uct_completion_t comp;
} ucp_device_atomics = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void ucp_device_atomic_on_copied(uct_completion_t *comp);

static ucs_status_t ucp_device_atomic_copy(const ucp_device_atomic_t *operation,
                                           const uint64_t *value)
{
    const size_t size = operation->word->length;
    ucp_copy_t *copy;

    ucs_status_t status = ucp_copy_new(&ucp_device_atomics.copier, operation->word, size,
                                       value != NULL ? UCP_COPY_IN : UCP_COPY_OUT, false, &copy);
    if (status != UCS_OK) {
        return status;
    }
    if (value != NULL) {
        memcpy(copy->bytes, value, size);
    } else {
        ucp_device_atomics.read = copy;
    }
    ucp_device_atomics.comp = (uct_completion_t){ucp_device_atomic_on_copied, 0, UCS_OK};
    ucp_copy_post(copy, &ucp_device_atomics.comp);
    return UCS_INPROGRESS;
}

/* Starts the first operation that does not fail at once. */
static void ucp_device_atomics_start(void)
{
    while (!ucs_list_is_empty(&ucp_device_atomics.operations)) {
        ucp_device_atomic_t *first =
            ucs_list_head(&ucp_device_atomics.operations, ucp_device_atomic_t, link);
        first->status = ucp_device_atomic_copy(first, NULL);
        if (first->status == UCS_INPROGRESS) {
            return;
        }
        ucs_list_del(&first->link);
    }
}

/* A word that stays the same is not written, so an atomic read cannot undo a kernel's store. */
static ucs_status_t ucp_device_atomic_update(ucp_device_atomic_t *operation, const void *bytes)
{
    const ucp_wire_atomic_t *atomic = operation->atomic;
    const size_t size = operation->word->length;
    union {
        uint32_t narrow;
        uint64_t wide;
    } word = {.wide = 0};

    memcpy(&word, bytes, size);
    operation->old = uct_direct_atomic(&word, size, atomic->op, atomic->value, atomic->compare);
    return memcmp(&word, bytes, size) != 0 ? ucp_device_atomic_copy(operation, &word.wide) : UCS_OK;
}

static void ucp_device_atomic_on_copied(uct_completion_t *comp)
{
    ucp_device_atomic_t *first =
        ucs_list_head(&ucp_device_atomics.operations, ucp_device_atomic_t, link);
    ucp_copy_t *read = ucp_device_atomics.read;

    first->status = comp->status;
    if (read != NULL) {
        ucp_device_atomics.read = NULL;
        first->status = first->status ?: ucp_device_atomic_update(first, read->bytes);
        ucp_copy_free(read);
    }
    if (first->status != UCS_INPROGRESS) {
        ucs_list_del(&first->link);
        ucp_device_atomics_start();
    }
}

void ucp_device_atomic_post(ucp_device_atomic_t *operation)
{
    pthread_mutex_lock(&ucp_device_atomics.lock);
    if (!ucp_device_atomics.is_open) {
        ucp_device_atomics.is_open = true;
        ucp_copier_init(&ucp_device_atomics.copier, UCP_DEVICE_ATOMIC_PINNED_SIZE);
        ucs_list_head_init(&ucp_device_atomics.operations);
    }

    bool is_first = ucs_list_is_empty(&ucp_device_atomics.operations);
    operation->status = UCS_INPROGRESS;
    ucs_list_add_tail(&ucp_device_atomics.operations, &operation->link);
    if (is_first) {
        ucp_device_atomics_start();
    }
    pthread_mutex_unlock(&ucp_device_atomics.lock);
}

ucs_status_t ucp_device_atomic_test(const ucp_device_atomic_t *operation)
{
    pthread_mutex_lock(&ucp_device_atomics.lock);
    if (operation->status == UCS_INPROGRESS) {
        ucp_copier_progress(&ucp_device_atomics.copier, false);
    }
    ucs_status_t status = operation->status;
    pthread_mutex_unlock(&ucp_device_atomics.lock);
    return status;
}

void ucp_device_atomics_rest(void)
{
    pthread_mutex_lock(&ucp_device_atomics.lock);
    if (ucp_device_atomics.is_open && ucs_list_is_empty(&ucp_device_atomics.operations)) {
        ucp_device_atomics.is_open = false;
        ucp_copier_cleanup(&ucp_device_atomics.copier);
    }
    pthread_mutex_unlock(&ucp_device_atomics.lock);
}

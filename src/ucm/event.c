/*
 * The handlers of memory events, and which events the program reports by itself.
 *
 * Dispatching holds the read lock, which a thread may take recursively. No code allocates or frees
 * memory under the write lock, since the allocator itself may be waiting for the read lock.
 */
#include <ucm/event.h>

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

#define UCM_EVENT_FLAGS (UCM_EVENT_FLAG_NO_INSTALL | UCM_EVENT_FLAG_EXISTING_ALLOC)

typedef struct ucm_handler {
    struct ucm_handler *next;
    int events;
    int priority;
    ucm_event_callback_t cb;
    void *arg;
} ucm_handler_t;

static pthread_rwlock_t ucm_lock = PTHREAD_RWLOCK_INITIALIZER;
static ucm_handler_t *ucm_handlers; /* by rising priority */
static int ucm_external_events;

ucm_global_config_t ucm_global_opts = {.log_level = UCS_LOG_LEVEL_WARN, .enable_events = 1};

void ucm_set_global_opts(const ucm_global_config_t *ucm_opts)
{
    ucm_global_opts = *ucm_opts;
}

/*
 * Each change to the handler list is one store, so the list is consistent in a forked child even if
 * another thread held the lock.
 */
static void ucm_reset_lock(void)
{
    pthread_rwlock_init(&ucm_lock, NULL);
}

static void UCS_F_CTOR ucm_watch_forks(void)
{
    pthread_atfork(NULL, NULL, ucm_reset_lock);
}

void ucm_event_dispatch(ucm_event_type_t type, ucm_event_t *event, void (*perform)(ucm_event_t *))
{
    pthread_rwlock_rdlock(&ucm_lock);
    const ucm_handler_t *handler = ucm_handlers;

    for (; perform != NULL && handler != NULL && handler->priority < 0; handler = handler->next) {
        if (handler->events & type) {
            handler->cb(type, event, handler->arg);
        }
    }
    if (perform != NULL) {
        perform(event);
    }

    int saved_errno = errno;
    for (; handler != NULL; handler = handler->next) {
        if (handler->events & type) {
            handler->cb(type, event, handler->arg);
        }
    }
    pthread_rwlock_unlock(&ucm_lock);
    errno = saved_errno;
}

void ucm_vm_mmap(void *addr, size_t length)
{
    ucm_event_dispatch(UCM_EVENT_VM_MAPPED, &(ucm_event_t){.vm_mapped = {addr, length}}, NULL);
}

void ucm_vm_munmap(void *addr, size_t length)
{
    ucm_event_dispatch(UCM_EVENT_VM_UNMAPPED, &(ucm_event_t){.vm_unmapped = {addr, length}}, NULL);
}

ucs_status_t ucm_set_event_handler(int events, int priority, ucm_event_callback_t cb, void *arg)
{
    bool needs_hooks = !(events & UCM_EVENT_FLAG_NO_INSTALL) && ucm_test_events(events) != UCS_OK;

    if (cb == NULL) {
        return UCS_ERR_INVALID_PARAM;
    }
    if (needs_hooks || !ucm_global_opts.enable_events) {
        return UCS_ERR_UNSUPPORTED;
    }

    ucm_handler_t *handler = malloc(sizeof(*handler)), **place = &ucm_handlers;
    if (handler == NULL) {
        return UCS_ERR_NO_MEMORY;
    }

    pthread_rwlock_wrlock(&ucm_lock);
    while (*place != NULL && (*place)->priority <= priority) {
        place = &(*place)->next;
    }
    *handler = (ucm_handler_t){*place, events & ~UCM_EVENT_FLAGS, priority, cb, arg};
    __atomic_store_n(place, handler, __ATOMIC_RELEASE); /* for the child of a fork */
    pthread_rwlock_unlock(&ucm_lock);
    return UCS_OK;
}

void ucm_unset_event_handler(int events, ucm_event_callback_t cb, void *arg)
{
    ucm_handler_t *handler, *unused = NULL;

    pthread_rwlock_wrlock(&ucm_lock);
    for (ucm_handler_t **place = &ucm_handlers; (handler = *place) != NULL;) {
        if (handler->cb == cb && handler->arg == arg) {
            handler->events &= ~events;
        }
        if (handler->events == 0) {
            *place = handler->next;
            __atomic_store_n(&handler->next, unused, __ATOMIC_RELEASE); /* for a forked child */
            unused = handler;
        } else {
            place = &handler->next;
        }
    }
    pthread_rwlock_unlock(&ucm_lock);

    while ((handler = unused) != NULL) {
        unused = handler->next;
        free(handler);
    }
}

void ucm_set_external_event(int events)
{
    __atomic_fetch_or(&ucm_external_events, events, __ATOMIC_RELAXED);
    ucm_event_dispatch(UCM_EVENT_EXTERNAL_CHANGED, NULL, NULL);
}

void ucm_unset_external_event(int events)
{
    __atomic_fetch_and(&ucm_external_events, ~events, __ATOMIC_RELAXED);
    ucm_event_dispatch(UCM_EVENT_EXTERNAL_CHANGED, NULL, NULL);
}

ucs_status_t ucm_test_external_events(int events)
{
    int covered = __atomic_load_n(&ucm_external_events, __ATOMIC_RELAXED) | UCM_EVENT_FLAGS;

    return (events & ~covered) == 0 ? UCS_OK : UCS_ERR_UNSUPPORTED;
}

ucs_status_t ucm_test_events(int events)
{
    return ucm_test_external_events(events);
}

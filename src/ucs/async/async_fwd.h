/*
 * Handlers for descriptors and timers that run while the program is busy elsewhere.
 *
 * One thread serves the whole process, from the first handler until the last is removed. It runs
 * one handler at a time and holds no lock meanwhile: a handler takes the locks that it needs, and
 * may add, change and remove handlers, its own included. Any thread may make these calls.
 * The child of a fork starts with no handlers.
 */
#ifndef UCS_ASYNC_ASYNC_FWD_H
#define UCS_ASYNC_ASYNC_FWD_H

#include <ucs/config/types.h>
#include <ucs/sys/event_set.h>
#include <ucs/time/time_def.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

/* Names a group of handlers for ucs_async_poll. It is not a lock. */
typedef struct ucs_async_context ucs_async_context_t;

/* `id` is the descriptor or the timer. A timer has no events. */
typedef void (*ucs_async_event_cb_t)(int id, ucs_event_set_types_t events, void *arg);

/* Makes a context for handlers of descriptors and timers, such as a UCT worker needs. */
ucs_status_t ucs_async_context_create(ucs_async_mode_t mode, ucs_async_context_t **async_p);

/* Destroys a context. Any of its handlers that remain are removed, with a warning. */
void ucs_async_context_destroy(ucs_async_context_t *async);

/*
 * Watches a descriptor, which becomes the id of the handler and must stay open until the handler
 * is removed. `async` may be NULL. A second handler for it gets UCS_ERR_ALREADY_EXISTS.
 */
ucs_status_t ucs_async_set_event_handler(ucs_async_mode_t mode, int event_fd,
                                         ucs_event_set_types_t events, ucs_async_event_cb_t cb,
                                         void *arg, ucs_async_context_t *async);

/* Calls `cb` every `interval` nanoseconds, without making up for missed periods. Ids are > 0. */
ucs_status_t ucs_async_add_timer(ucs_async_mode_t mode, ucs_time_t interval,
                                 ucs_async_event_cb_t cb, void *arg, ucs_async_context_t *async,
                                 int *timer_id_p);

/* Replaces the events that a descriptor is watched for. With none, the handler is not called. */
ucs_status_t ucs_async_modify_handler(int fd, ucs_event_set_types_t events);

/*
 * Removes a handler, so that no new call of it starts. With `sync`, also waits for a call that is
 * running on another thread, so do not hold a lock that the handler takes. An unknown id gets
 * UCS_ERR_NO_ELEM.
 */
ucs_status_t ucs_async_remove_handler(int id, int sync);

/* Runs the POLL-mode handlers that are ready: those of `async`, or all if it is NULL. */
void ucs_async_poll(ucs_async_context_t *async);

END_C_DECLS

#endif

/* What our own code needs of the handlers that event.c keeps, beyond the public API. */
#ifndef UCM_EVENT_H
#define UCM_EVENT_H

#include <ucm/api/ucm.h>

/* The program has made or withdrawn a promise of external events. It carries no arguments. */
#define UCM_EVENT_EXTERNAL_CHANGED UCS_BIT(23)

/*
 * Runs the handlers of `type` in order, with `perform`, if there is one, at priority 0.
 * Leaves errno as `perform`, or a handler before it, set it.
 */
void ucm_event_dispatch(ucm_event_type_t type, ucm_event_t *event, void (*perform)(ucm_event_t *));

#endif

/* The internal interface to the handlers of memory events. */
#pragma once

#include <ucm/api/ucm.h>

/* The set of external events has changed. This event has no arguments. */
#define UCM_EVENT_EXTERNAL_CHANGED UCS_BIT(23)

/*
 * Runs the handlers of `type` in order of priority. `perform`, unless it is NULL, runs at priority
 * 0. The handlers that run after it cannot change errno.
 */
void ucm_event_dispatch(ucm_event_type_t type, ucm_event_t *event, void (*perform)(ucm_event_t *));

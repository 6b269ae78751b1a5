/* What can happen to a file descriptor. */
#ifndef UCS_SYS_EVENT_SET_H
#define UCS_SYS_EVENT_SET_H

#include <ucs/sys/compiler_def.h>

typedef enum {
    UCS_EVENT_SET_EVREAD = UCS_BIT(0),
    UCS_EVENT_SET_EVWRITE = UCS_BIT(1),
    UCS_EVENT_SET_EVERR = UCS_BIT(2), /* an error or a hang-up; reported even if not asked for */
    UCS_EVENT_SET_EDGE_TRIGGERED = UCS_BIT(3)
} ucs_event_set_type_t;

/* A mask of the above. */
typedef uint8_t ucs_event_set_types_t;

#endif

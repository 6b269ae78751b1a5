/* Flags that older programs pass when they register a progress callback. */
#ifndef UCS_DATASTRUCT_CALLBACKQ_COMPAT_H
#define UCS_DATASTRUCT_CALLBACKQ_COMPAT_H

#include <ucs/sys/compiler_def.h>

enum ucs_callbackq_flags {
    UCS_CALLBACKQ_FLAG_FAST = UCS_BIT(0),
    UCS_CALLBACKQ_FLAG_ONESHOT = UCS_BIT(1)
};

#endif

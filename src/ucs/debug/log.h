/* Logging (ucs_error down to ucs_debug) and assertions, for our own code. */
#pragma once

#include <ucs/debug/log_def.h>

/* Logs that an allocation has failed, and evaluates to UCS_ERR_NO_MEMORY. */
#define ucs_no_memory(what)                                                                        \
    ({                                                                                             \
        ucs_error("no memory for %s", what);                                                       \
        UCS_ERR_NO_MEMORY;                                                                         \
    })

/* Without UCS_ASSERTIONS the condition is compiled, but never evaluated. */
#ifdef UCS_ASSERTIONS
#define ucs_assert(condition)                                                                      \
    (ucs_likely(condition)                                                                         \
         ? (void)0                                                                                 \
         : ucs_log_fatal_error("%s:%d: assertion failed: %s", __FILE__, __LINE__, #condition))
#else
#define ucs_assert(condition) ((void)(0 && (condition)))
#endif

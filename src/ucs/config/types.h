/* Types of configuration values, shared by all layers. */
#ifndef UCS_CONFIG_TYPES_H
#define UCS_CONFIG_TYPES_H

#include <ucs/sys/compiler_def.h>

#include <sys/socket.h>

BEGIN_C_DECLS

/* From the fewest messages to the most. */
typedef enum {
    UCS_LOG_LEVEL_FATAL,
    UCS_LOG_LEVEL_ERROR, /* an operation failed */
    UCS_LOG_LEVEL_WARN,  /* the operation continued, but the user should act */
    UCS_LOG_LEVEL_DIAG,  /* a fallback was taken, or a failure was handed to the program */
    UCS_LOG_LEVEL_INFO,  /* what was chosen */
    UCS_LOG_LEVEL_DEBUG, /* the life of each object */
    UCS_LOG_LEVEL_TRACE,
    UCS_LOG_LEVEL_TRACE_REQ,
    UCS_LOG_LEVEL_TRACE_DATA,
    UCS_LOG_LEVEL_TRACE_ASYNC,
    UCS_LOG_LEVEL_TRACE_FUNC,
    UCS_LOG_LEVEL_TRACE_POLL,
    UCS_LOG_LEVEL_LAST,
    UCS_LOG_LEVEL_PRINT
} ucs_log_level_t;

/* A source of log lines. */
typedef struct ucs_log_component_config {
    ucs_log_level_t log_level;
    char name[16];
    const char *file_filter; /* a glob for the source files that may log; NULL for all */
} ucs_log_component_config_t;

/* ucs_async_poll runs the handlers of POLL mode, and the async thread those of any other. */
typedef enum {
    UCS_ASYNC_MODE_SIGNAL,
    UCS_ASYNC_MODE_THREAD,
    UCS_ASYNC_MODE_THREAD_SPINLOCK = UCS_ASYNC_MODE_THREAD,
    UCS_ASYNC_MODE_THREAD_MUTEX,
    UCS_ASYNC_MODE_POLL,
    UCS_ASYNC_MODE_LAST
} ucs_async_mode_t;

extern const char *ucs_async_mode_names[];

typedef enum ucs_ternary_auto_value {
    UCS_NO,
    UCS_YES, /* fail if the feature is unavailable */
    UCS_TRY, /* continue without the feature if it is unavailable */
    UCS_AUTO,
    UCS_TERNARY_LAST
} ucs_ternary_auto_value_t;

typedef enum ucs_on_off_auto_value {
    UCS_CONFIG_OFF,
    UCS_CONFIG_ON,
    UCS_CONFIG_AUTO,
    UCS_CONFIG_ON_OFF_LAST
} ucs_on_off_auto_value_t;

typedef enum {
    UCS_CONFIG_PRINT_CONFIG = UCS_BIT(0), /* the NAME=value lines */
    UCS_CONFIG_PRINT_HEADER = UCS_BIT(1), /* a title above them */
    UCS_CONFIG_PRINT_DOC = UCS_BIT(2),    /* the meaning and syntax of each */
    UCS_CONFIG_PRINT_HIDDEN = UCS_BIT(3),
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = UCS_BIT(4) /* "# " before a value that is the default */
} ucs_config_print_flags_t;

#define UCS_CONFIG_ARRAY_FIELD(type, items)                                                        \
    struct {                                                                                       \
        type *items; /* NOLINT(bugprone-macro-parentheses): a declarator */                        \
        unsigned count;                                                                            \
        unsigned truncated;                                                                        \
    }

#define UCS_CONFIG_STRING_ARRAY_FIELD(items) UCS_CONFIG_ARRAY_FIELD(char *, items)

typedef UCS_CONFIG_STRING_ARRAY_FIELD(names) ucs_config_names_array_t;

typedef enum {
    UCS_CONFIG_ALLOW_LIST_ALLOW_ALL, /* "all"; the array is empty */
    UCS_CONFIG_ALLOW_LIST_ALLOW,     /* "a,b" */
    UCS_CONFIG_ALLOW_LIST_NEGATE     /* "^a,b" */
} ucs_config_allow_list_mode_t;

typedef struct {
    ucs_config_names_array_t array;
    ucs_config_allow_list_mode_t mode;
} ucs_config_allow_list_t;

/* Points at an address that someone else owns. */
typedef struct ucs_sock_addr {
    const struct sockaddr *addr;
    socklen_t addrlen;
} ucs_sock_addr_t;

END_C_DECLS

#endif

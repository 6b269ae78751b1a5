/*
 * Logging. A message is one line, written by one system call, from any thread. Formats may use %m,
 * errno is left as it was, and the arguments are not evaluated unless the level is on.
 */
#ifndef UCS_DEBUG_LOG_DEF_H
#define UCS_DEBUG_LOG_DEF_H

#include <ucs/config/global_opts.h>

#include <stdarg.h>

BEGIN_C_DECLS

#define ucs_log_component_is_enabled(level, component)                                             \
    ucs_unlikely((level) <= (component)->log_level)

#define ucs_log_component(level, component, ...)                                                   \
    do {                                                                                           \
        if (ucs_log_component_is_enabled(level, component)) {                                      \
            ucs_log_dispatch(__FILE__, __LINE__, __func__, level, component, __VA_ARGS__);         \
        }                                                                                          \
    } while (0)

#define ucs_log_is_enabled(level)                                                                  \
    ucs_log_component_is_enabled(level, &ucs_global_opts.log_component)
#define ucs_log(level, ...) ucs_log_component(level, &ucs_global_opts.log_component, __VA_ARGS__)

#define ucs_error(...) ucs_log(UCS_LOG_LEVEL_ERROR, __VA_ARGS__)
#define ucs_warn(...)  ucs_log(UCS_LOG_LEVEL_WARN, __VA_ARGS__)
#define ucs_diag(...)  ucs_log(UCS_LOG_LEVEL_DIAG, __VA_ARGS__)
#define ucs_info(...)  ucs_log(UCS_LOG_LEVEL_INFO, __VA_ARGS__)
#define ucs_debug(...) ucs_log(UCS_LOG_LEVEL_DEBUG, __VA_ARGS__)
#define ucs_trace(...) ucs_log(UCS_LOG_LEVEL_TRACE, __VA_ARGS__)

/* Indexed by level, with NULL at UCS_LOG_LEVEL_LAST. */
extern const char *ucs_log_level_names[];

/* Logs a message without checking its level. Most callers use the macros above. */
void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *comp_conf, const char *format, ...)
    UCS_F_PRINTF(6, 7) __attribute__((cold));

typedef enum {
    UCS_LOG_FUNC_RC_STOP,    /* the message is dealt with */
    UCS_LOG_FUNC_RC_CONTINUE /* pass it to the handler below, and at last to the log file */
} ucs_log_func_rc_t;

typedef ucs_log_func_rc_t (*ucs_log_func_t)(const char *file, unsigned line, const char *function,
                                            ucs_log_level_t level,
                                            const ucs_log_component_config_t *comp_conf,
                                            const char *format, va_list ap);

/*
 * A stack of up to 32 handlers that see each message first, on the thread that logs it. One thread
 * at a time may change the stack.
 */
void ucs_log_push_handler(ucs_log_func_t handler);
void ucs_log_pop_handler(void);

/* Writes a line to standard error and aborts. For broken invariants, never for bad input. */
void ucs_log_fatal_error(const char *format, ...) UCS_F_PRINTF(1, 2) UCS_F_NORETURN;

END_C_DECLS

#endif

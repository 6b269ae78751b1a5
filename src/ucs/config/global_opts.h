/* The settings of the whole process, read when libucs is loaded. */
#ifndef UCS_CONFIG_GLOBAL_OPTS_H
#define UCS_CONFIG_GLOBAL_OPTS_H

#include <ucs/config/types.h>
#include <ucs/type/status.h>

#include <stdio.h>

BEGIN_C_DECLS

typedef struct {
    ucs_log_component_config_t log_component; /* UCX_LOG_LEVEL */
    char *log_file;                           /* UCX_LOG_FILE */
    char reserved[96];        /* zeros, where a program built against UCX expects more settings */
    int warn_unused_env_vars; /* UCX_WARN_UNUSED_ENV_VARS */
    char reserved2[304];
    int cpu_tuning; /* UCX_CPU_TUNING; see ucs/arch/cpu.h */
} ucs_global_opts_t;

extern ucs_global_opts_t ucs_global_opts;

/* Names go without "UCX_". An unknown one gets UCS_ERR_NO_ELEM. */
ucs_status_t ucs_global_opts_set_value(const char *name, const char *value);
ucs_status_t ucs_global_opts_get_value(const char *name, char *value, size_t max);

/* Writes them as UCX_NAME=value lines. */
void ucs_global_opts_print(FILE *stream, ucs_config_print_flags_t print_flags);

END_C_DECLS

#endif

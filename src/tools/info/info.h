/* The parts of ucx_info. Each prints one topic, and ends the program with one line if it cannot. */
#pragma once

#include <ucp/api/ucp.h>

#include <ucs/config/settings.h>
#include <ucs/sys/rdma.h>

/* UCX's libucs lacks these functions. Call them only if info_library_is_ours(). */
#pragma weak ucs_rdma_for_each_port
#pragma weak ucs_settings_find_unused
#pragma weak ucs_settings_print
#pragma weak ucs_settings_read
#pragma weak ucs_settings_release

#define INFO_MAX_TABLES 64

typedef struct {
    const char *name;
    uint64_t value;
} info_choice_t;

/* Made from config.h and config.status by the build. The list ends with NULL. */
extern const char info_configure_arguments[];
extern const char *const info_build_macros[][2];

__attribute__((noreturn)) void info_fail(const char *format, ...) UCS_F_PRINTF(1, 2);

/* Fails with "cannot ACTION: STATUS" unless the status is UCS_OK. */
void info_check(ucs_status_t status, const char *action);

/* Opens a stream into memory. After closing it, the caller must free `*text`. */
FILE *info_open_text(char **text, size_t *length);
void info_close_text(FILE *stream);

/* The value of an option, by its long name: NULL if it is not given, and "" for a flag. */
const char *info_option(const char *name);

/* The second value of the option that takes two. */
const char *info_second_word(void);

/*
 * Returns the value of the choice that `text` names, for the option -`letter`. A NULL text selects
 * the first choice.
 */
uint64_t info_choose(char letter, const char *text, const info_choice_t *choices);

/* What -D asks for, as a set of UCS_BIT(uct_device_type_t). */
unsigned info_device_types(void);

/* Whether the loaded libraries are Laneway's. LD_LIBRARY_PATH may have put UCX's in their place. */
bool info_library_is_ours(void);
const char *info_library_path(void);

/* Whether one process may read another's memory. Returns 0, or an errno. */
int info_try_cma(void);

/* The settings of every memory domain and transport, if the library is ours. Returns how many. */
unsigned info_list_tables(const ucs_settings_table_t *tables[INFO_MAX_TABLES]);

/*
 * Reads the settings of one table, and prints them unless `stream` is NULL. A bad value is logged.
 */
ucs_status_t info_read_table(const ucs_settings_table_t *table, FILE *stream,
                             ucs_config_print_flags_t flags);

/* Connects an endpoint as -P and -A say, and passes it to `show`. */
void info_show_endpoint(void (*show)(ucp_ep_h ep, FILE *stream));

/* The topics. */
void info_print_version(void);
void info_print_system(void);
void info_print_copy_speed(void);
void info_print_build(void);
void info_print_types(void);
void info_print_devices(void);
void info_print_topology(void);
void info_print_config(void);
void info_print_memory(void);
void info_print_context(void);
void info_print_worker(void);
void info_print_endpoint(void);
void info_print_explanation(void);
void info_print_calibration(void);
void info_print_diagnosis(void);

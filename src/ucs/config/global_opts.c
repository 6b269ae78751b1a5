/* The settings of the whole process. Reading them is all that libucs does when it is loaded. */
#include <ucs/config/file.h>
#include <ucs/config/value.h>
#include <ucs/debug/log.h>
#include <ucs/debug/log_file.h>

#include <errno.h>
#include <string.h>

ucs_global_opts_t ucs_global_opts = {.log_component = {UCS_LOG_LEVEL_WARN, "UCX", NULL}};

/* In the order of ucs_cpu_tuning_t. */
static const char *const ucs_cpu_tuning_names[] = {"auto", "generic", "zen3", "zen4", NULL};

static const ucs_setting_t ucs_global_fields[] = {
    {"LOG_LEVEL", "warn",
     "The least severe kind of message to log. \"info\" shows the chosen lanes, each fallback,\n"
     "and the variables that are ignored.",
     UCS_SETTING_ENUM, offsetof(ucs_global_opts_t, log_component.log_level), ucs_log_level_names},
    {"LOG_FILE", "",
     "Where the log goes: stdout (also if empty), stderr, or a file to append to.\n"
     "In a file name, %h is the host, %p the process ID, %e the program, %u the user, %i the\n"
     "user ID, %c the CPU and %t the time.",
     UCS_SETTING_STRING, offsetof(ucs_global_opts_t, log_file), NULL},
    {"WARN_UNUSED_ENV_VARS", "y", "Warn of variables whose names are misspelt.", UCS_SETTING_BOOL,
     offsetof(ucs_global_opts_t, warn_unused_env_vars), NULL},
    {"CPU_TUNING", "auto",
     "Whose default costs and shared-memory tunings to use: those of AMD's CPUs up to Zen 3\n"
     "(zen3), of its later ones (zen4), or of all others (generic). auto follows this host's CPU.",
     UCS_SETTING_ENUM, offsetof(ucs_global_opts_t, cpu_tuning), ucs_cpu_tuning_names},
    {0}};

static const ucs_settings_table_t ucs_global_table = {.title = "UCS global",
                                                      .prefix = "",
                                                      .size = sizeof(ucs_global_opts_t),
                                                      .fields = ucs_global_fields};

/* Loading cannot fail, so each field is read by itself, and a bad value leaves its default. */
static void ucs_global_opts_read_field(const ucs_setting_t *field)
{
    const ucs_setting_t fields[] = {*field, {0}};
    ucs_settings_table_t table = ucs_global_table;
    ucs_global_opts_t opts;

    table.fields = fields;
    if (ucs_settings_read(&table, NULL, &opts) == UCS_OK) {
        memcpy((char *)&ucs_global_opts + field->offset, (char *)&opts + field->offset,
               ucs_value_size(field->type));
    } else {
        ucs_settings_set(&table, &ucs_global_opts, field->name, field->default_text);
    }
}

static void UCS_F_CTOR ucs_global_opts_load(void)
{
    const ucs_setting_t *log_file = &ucs_global_fields[1];
    int saved_errno = errno;

    /* Errors at load time avoid standard output, since libucs may be preloaded into any program. */
    ucs_log_file_open("stderr");
    ucs_global_opts_read_field(log_file);

    bool has_file = ucs_global_opts.log_file != NULL && *ucs_global_opts.log_file != '\0';
    ucs_log_file_open(has_file ? ucs_global_opts.log_file : "stderr");
    for (const ucs_setting_t *field = ucs_global_fields; field->name != NULL; field++) {
        if (field != log_file) {
            ucs_global_opts_read_field(field);
        }
    }
    if (!has_file) {
        ucs_log_file_open("stdout");
    }
    ucs_config_file_library_loaded();
    errno = saved_errno;
}

ucs_status_t ucs_global_opts_set_value(const char *name, const char *value)
{
    ucs_status_t status = ucs_settings_set(&ucs_global_table, &ucs_global_opts, name, value);

    if (status == UCS_OK && strcmp(name, "LOG_FILE") == 0) {
        ucs_log_file_open(ucs_global_opts.log_file);
    }
    return status;
}

ucs_status_t ucs_global_opts_get_value(const char *name, char *value, size_t max)
{
    return ucs_settings_get(&ucs_global_table, &ucs_global_opts, name, value, max);
}

void ucs_global_opts_print(FILE *stream, ucs_config_print_flags_t print_flags)
{
    ucs_settings_print(&ucs_global_table, &ucs_global_opts, stream, NULL, print_flags);
}

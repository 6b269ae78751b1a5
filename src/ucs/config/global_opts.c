/* The settings of the whole process. Reading them is all that libucs does when it is loaded. */
#include <ucs/config/settings.h>
#include <ucs/debug/log.h>
#include <ucs/debug/log_file.h>

#include <errno.h>
#include <string.h>

ucs_global_opts_t ucs_global_opts = {.log_component = {UCS_LOG_LEVEL_WARN, "UCX", NULL}};

static const ucs_setting_t ucs_global_fields[] = {
    {"LOG_LEVEL", "warn", "The least severe kind of message to log. \"info\" shows what is chosen.",
     UCS_SETTING_ENUM, offsetof(ucs_global_opts_t, log_component.log_level), ucs_log_level_names},
    {"LOG_FILE", "",
     "Where the log goes: stdout (also if empty), stderr, or a file to append to.\n"
     "In a file name, %h stands for the host name and %p for the process ID.",
     UCS_SETTING_STRING, offsetof(ucs_global_opts_t, log_file), NULL},
    {0}};

static const ucs_settings_table_t ucs_global_table = {.title = "UCS global",
                                                      .prefix = "",
                                                      .size = sizeof(ucs_global_opts_t),
                                                      .fields = ucs_global_fields};

/* Loading cannot fail, so each field is read by itself, and a bad one does not cost the other. */
static bool ucs_global_opts_read_field(const ucs_setting_t *field, ucs_global_opts_t *opts)
{
    const ucs_setting_t fields[] = {*field, {0}};
    ucs_settings_table_t table = ucs_global_table;

    table.fields = fields;
    return ucs_settings_read(&table, NULL, opts) == UCS_OK;
}

static void UCS_F_CTOR ucs_global_opts_load(void)
{
    int saved_errno = errno;
    ucs_global_opts_t opts;

    if (ucs_global_opts_read_field(&ucs_global_fields[1], &opts)) {
        ucs_global_opts.log_file = opts.log_file;
        ucs_log_file_open(opts.log_file);
    }
    if (ucs_global_opts_read_field(&ucs_global_fields[0], &opts)) {
        ucs_global_opts.log_component.log_level = opts.log_component.log_level;
    }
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

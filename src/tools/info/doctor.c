/* ucx_info --doctor: the findings, the order of the checks, and the check of the settings. */
#include <tools/info/doctor.h>

#include <ucp/api/ucp.h>

#include <ucs/config/global_opts.h>
#include <ucs/debug/log_def.h>

#include <stdarg.h>
#include <stdlib.h>

static struct {
    const char *check;
    const char *cure_for_log;
    bool has_kept;
    char kept[DOCTOR_LINE_MAX];
    unsigned counts[DOCTOR_PROBLEM + 1];
} doctor;

void doctor_begin(const char *check, const char *cure_for_log)
{
    doctor.check = check;
    doctor.cure_for_log = cure_for_log;
    doctor.has_kept = false;
}

const char *doctor_take_log(void)
{
    bool has_kept = doctor.has_kept;

    doctor.has_kept = false;
    return has_kept ? doctor.kept : "the library gives no cause";
}

static void doctor_print_finding(doctor_level_t level, const char *format, va_list args)
{
    static const char *const names[] = {"ok", "WARNING", "PROBLEM"};

    doctor.counts[level]++;
    printf("%-8s %s: ", names[level], doctor.check);
    vprintf(format, args);
    putchar('\n');
}

void doctor_find(doctor_level_t level, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    doctor_print_finding(level, format, args);
    va_end(args);
}

void doctor_cure(const char *format, ...)
{
    va_list args;

    printf("%8s cure: ", "");
    va_start(args, format);
    vprintf(format, args);
    va_end(args);
    putchar('\n');
}

static ucs_log_func_rc_t doctor_on_log(const char *file, unsigned line, const char *function,
                                       ucs_log_level_t level,
                                       const ucs_log_component_config_t *component,
                                       const char *format, va_list args)
{
    if (level > UCS_LOG_LEVEL_WARN) {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    if (doctor.cure_for_log == NULL) {
        if (!doctor.has_kept) {
            vsnprintf(doctor.kept, sizeof(doctor.kept), format, args);
        }
        doctor.has_kept = true;
        return UCS_LOG_FUNC_RC_STOP;
    }
    doctor_print_finding(level == UCS_LOG_LEVEL_WARN ? DOCTOR_WARNING : DOCTOR_PROBLEM, format,
                         args);
    doctor_cure("%s", doctor.cure_for_log);
    return UCS_LOG_FUNC_RC_STOP;
}

static void doctor_on_unused(const ucs_settings_unused_t *unused, void *arg)
{
    if (unused->is_known) {
        doctor_find(DOCTOR_WARNING, "%s is a setting of UCX that is ignored here", unused->name);
        doctor_cure("remove it, unless UCX runs with the same settings");
    } else {
        doctor_find(DOCTOR_PROBLEM, "%s is not a setting, and is ignored", unused->name);
        doctor_cure("write %s", unused->suggestion ?: "one of the names that ucx_info -c lists");
    }
}

/* Returns whether every value can be read. */
static bool doctor_check_settings(void)
{
    const ucs_settings_table_t *tables[INFO_MAX_TABLES];
    ucs_settings_catalog_t catalog = {.tables = tables, .table_count = info_list_tables(tables)};
    unsigned findings = doctor.counts[DOCTOR_WARNING] + doctor.counts[DOCTOR_PROBLEM];
    ucs_status_t status = UCS_OK;
    ucp_config_t *config;
    char *printed = NULL;
    size_t length;

    doctor_begin("settings",
                 "correct it in the environment or in ucx.conf; ucx_info -f explains each");
    for (unsigned i = 0; i < catalog.table_count && status == UCS_OK; i++) {
        status = info_read_table(tables[i], NULL, 0);
    }
    if (status != UCS_OK || ucp_config_read(NULL, NULL, &config) != UCS_OK) {
        return false;
    }

    FILE *stream = info_open_text(&printed, &length);

    ucp_config_print(config, stream, "", UCS_CONFIG_PRINT_CONFIG | UCS_CONFIG_PRINT_HIDDEN);
    info_close_text(stream);
    catalog.printed = printed;
    ucs_settings_find_unused(&catalog, NULL, doctor_on_unused, NULL);
    if (findings == doctor.counts[DOCTOR_WARNING] + doctor.counts[DOCTOR_PROBLEM]) {
        doctor_find(DOCTOR_OK, "every UCX_* variable is known, and has a good value");
    }
    free(printed);
    ucp_config_release(config);
    return true;
}

void info_print_diagnosis(void)
{
    doctor_check_library();
    doctor_check_ptrace();
    doctor_check_shared_memory();
    doctor_check_descriptors();

    /*
     * The library's warnings become findings, except for those that the settings check makes too.
     */
    ucs_global_opts_set_value("LOG_LEVEL", "warn");
    ucs_global_opts_set_value("WARN_UNUSED_ENV_VARS", "n");
    ucs_log_push_handler(doctor_on_log);
    if (info_library_is_ours() && doctor_check_settings()) {
        doctor_peer_t peer = doctor_peer_start();
        char *chosen;

        doctor_check_locked_memory(doctor_check_network(&chosen));
        doctor_check_gpu(chosen, &peer);
        doctor_peer_end(&peer);
        free(chosen);
    } else {
        puts("The devices can be checked once the problem above is fixed.");
    }
    ucs_log_pop_handler();

    printf("Problems: %u. Warnings: %u.\n", doctor.counts[DOCTOR_PROBLEM],
           doctor.counts[DOCTOR_WARNING]);
    if (doctor.counts[DOCTOR_PROBLEM] > 0) {
        exit(EXIT_FAILURE);
    }
}

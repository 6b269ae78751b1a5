/* The log lines for UCX_* variables that are misspelt, or that have no effect on Laneway. */
#include <ucp/context/context.h>

#include <ucs/debug/log.h>

#include <search.h>
#include <stdlib.h>
#include <string.h>

#define UCP_MAX_SETTINGS_TABLES 64

/* The variables that have been logged. A process with many contexts says each thing once. */
static void *ucp_logged_names;

static void UCS_F_DTOR ucp_logged_names_free(void)
{
    tdestroy(ucp_logged_names, free);
    ucp_logged_names = NULL;
}

static bool ucp_name_is_new(const char *name)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    char *copy = strdup(name), **entry;

    pthread_mutex_lock(&lock);
    entry = copy != NULL ? tsearch(copy, &ucp_logged_names, (__compar_fn_t)strcmp) : NULL;
    bool is_new = entry != NULL && *entry == copy;
    pthread_mutex_unlock(&lock);
    if (!is_new) {
        free(copy);
    }
    return is_new;
}

static void ucp_log_unused(const ucs_settings_unused_t *unused, void *arg)
{
    if (unused->is_known) {
        if (ucs_log_is_enabled(UCS_LOG_LEVEL_INFO) && ucp_name_is_new(unused->name)) {
            ucs_info("%s is a setting of UCX that has no effect on Laneway", unused->name);
        }
    } else if (ucs_global_opts.warn_unused_env_vars && ucp_name_is_new(unused->name)) {
        ucs_warn("%s is not a setting%s%s%s (UCX_WARN_UNUSED_ENV_VARS=n silences this)",
                 unused->name, unused->suggestion != NULL ? ": did you mean " : "",
                 unused->suggestion ?: ": ucx_info -c lists them",
                 unused->suggestion != NULL ? "?" : "");
    }
}

void ucp_config_check_names(const ucp_config_t *config, const uct_component_h *components,
                            unsigned component_count)
{
    const ucs_settings_table_t *tables[UCP_MAX_SETTINGS_TABLES] = {&ucp_settings_table};
    ucs_settings_catalog_t catalog = {.tables = tables, .table_count = 1};
    uct_transport_info_t transport;

    for (unsigned i = 0; i < component_count; i++) {
        for (unsigned j = 0; uct_ext_transport_query(components[i], j, &transport); j++) {
            ucs_assert(catalog.table_count + 2 <= UCP_MAX_SETTINGS_TABLES);
            tables[catalog.table_count++] = j == 0 ? transport.md_settings : NULL;
            tables[catalog.table_count++] = transport.settings;
        }
    }
    ucs_settings_find_unused(&catalog, config->env_prefix, ucp_log_unused, NULL);
    for (const ucp_config_change_t *each = config->changes; each != NULL; each = each->next) {
        ucs_settings_check_name(&catalog, each->name, ucp_log_unused, NULL);
    }
}

/* ucx_info -c: the settings of ucs, of every memory domain and transport, and of ucp. */
#include <tools/info/info.h>

#include <ucp/api/ucp.h>
#include <uct/base/component.h>

#include <ucs/config/global_opts.h>

#include <stdlib.h>
#include <string.h>

bool info_library_is_ours(void)
{
    uct_component_h *components;
    unsigned count;
    bool ours;

    info_check(uct_query_components(&components, &count), "list the components");
    ours = count > 0 && components[0]->magic == UCT_COMPONENT_MAGIC;
    uct_release_component_list(components);
    return ours;
}

ucs_status_t info_read_table(const ucs_settings_table_t *table, FILE *stream,
                             ucs_config_print_flags_t flags)
{
    void *values = malloc(table->size);
    ucs_status_t status =
        values != NULL ? ucs_settings_read(table, NULL, values) : UCS_ERR_NO_MEMORY;

    if (status == UCS_OK && stream != NULL) {
        ucs_settings_print(table, values, stream, NULL, flags);
    }
    if (status == UCS_OK) {
        ucs_settings_release(table, values);
    }
    free(values);
    return status;
}

/*
 * Takes the tables from the components, since the public API cannot read the settings of a
 * transport that has no device.
 */
unsigned info_list_tables(const ucs_settings_table_t *tables[INFO_MAX_TABLES])
{
    uct_component_h *components;
    unsigned count, listed = 0;

    info_check(uct_query_components(&components, &count), "list the components");
    for (unsigned i = 0; i < count; i++) {
        tables[listed] = components[i]->md_settings;
        listed += tables[listed] != NULL;
        for (size_t j = 0; components[i]->transports[j] != NULL; j++) {
            tables[listed] = components[i]->transports[j]->settings;
            listed += tables[listed] != NULL;
        }
    }
    uct_release_component_list(components);
    return listed;
}

static void info_print_all_tables(FILE *stream, ucs_config_print_flags_t flags)
{
    const ucs_settings_table_t *tables[INFO_MAX_TABLES];
    ucp_config_t *config;

    ucs_global_opts_print(stream, flags);
    if (info_library_is_ours()) {
        for (unsigned i = 0, count = info_list_tables(tables); i < count; i++) {
            info_check(info_read_table(tables[i], stream, flags), "read the settings");
        }
    } else {
        fputs("ucx_info: the library is not Laneway, so its transports are left out\n", stderr);
    }
    info_check(ucp_config_read(NULL, NULL, &config), "read the settings");
    ucp_config_print(config, stream, "UCP context configuration", flags);
    ucp_config_release(config);
}

/*
 * `text` is a series of entries, each a setting or a title, separated by `gap`. A setting's
 * NAME=value is the last line of its entry. A title is printed only if one of its settings matches
 * the filter.
 */
static void info_print_matches(char *text, const char *gap, const char *filter)
{
    const char *title = NULL;

    for (char *end; (end = strstr(text, gap)) != NULL; text = end + strlen(gap)) {
        *end = '\0';

        const char *line = strrchr(text, '\n') ?: text;
        const char *equals = strchr(line, '=');

        if (equals == NULL) {
            title = text + strspn(text, "\n");
        } else if (memmem(line, equals - line, filter, strlen(filter)) != NULL) {
            if (title != NULL) {
                printf("%s%s", title, gap);
                title = NULL;
            }
            printf("%s%s", text, gap);
        }
    }
}

void info_print_config(void)
{
    bool is_full = info_option("full") != NULL;
    ucs_config_print_flags_t flags =
        UCS_CONFIG_PRINT_CONFIG | (is_full ? UCS_CONFIG_PRINT_HEADER | UCS_CONFIG_PRINT_DOC : 0) |
        (info_option("all") != NULL ? UCS_CONFIG_PRINT_HIDDEN : 0) |
        (info_option("comment") != NULL ? UCS_CONFIG_PRINT_COMMENT_DEFAULT : 0);
    char *text = NULL;
    size_t length;
    FILE *stream = info_open_text(&text, &length);

    info_print_all_tables(stream, flags);
    info_close_text(stream);
    if (is_full) {
        puts("# The settings of Laneway, in the form of a ucx.conf\n");
    }
    info_print_matches(text, is_full ? "\n\n" : "\n", info_option("filter") ?: "");
    free(text);
}

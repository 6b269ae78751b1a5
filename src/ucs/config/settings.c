/* Applies variables to the struct that a table describes, and prints it. value.c has the syntax. */
#include <ucs/config/file.h>
#include <ucs/config/value.h>
#include <ucs/debug/log.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UCS_SETTINGS_TEXT_MAX 256

static void *ucs_settings_at(const void *config, const ucs_setting_t *field)
{
    return (char *)config + field->offset;
}

const char *ucs_settings_prefix(const ucs_settings_table_t *table, int rank)
{
    if (rank > 0) {
        return table->fallbacks[rank - 1];
    }
    return table->prefix != NULL ? table->prefix : "";
}

/* What follows `prefix` in `text`; NULL if it is not there, or if either is NULL. */
static const char *ucs_settings_after(const char *text, const char *prefix)
{
    if (text == NULL || prefix == NULL || strncmp(text, prefix, strlen(prefix)) != 0) {
        return NULL;
    }
    return text + strlen(prefix);
}

const char *ucs_settings_unalias(const char *name)
{
    static const char *const aliases[][2] = {{"MAX_RNDV_LANES", "MAX_RNDV_RAILS"},
                                             {"MAX_RMA_LANES", "MAX_RMA_RAILS"}};

    for (size_t i = 0; i < ucs_array_size(aliases); i++) {
        const char *rest = ucs_settings_after(name, aliases[i][0]);

        if (rest != NULL && (*rest == '\0' || *rest == '=')) {
            return aliases[i][1];
        }
    }
    return name;
}

/* The field whose name is `text` up to any '='. */
static const ucs_setting_t *ucs_settings_match(const ucs_settings_table_t *table, const char *text)
{
    text = ucs_settings_unalias(text);
    for (const ucs_setting_t *field = table->fields; text != NULL && field->name != NULL; field++) {
        const char *rest = ucs_settings_after(text, field->name);

        if (rest != NULL && (*rest == '\0' || *rest == '=')) {
            return field;
        }
    }
    return NULL;
}

static const ucs_setting_t *ucs_settings_find(const ucs_settings_table_t *table, const char *name)
{
    const ucs_setting_t *field = NULL;

    for (int rank = 0; rank <= UCS_SETTINGS_MAX_FALLBACKS && field == NULL; rank++) {
        field =
            ucs_settings_match(table, ucs_settings_after(name, ucs_settings_prefix(table, rank)));
    }
    return field != NULL ? field : ucs_settings_match(table, name);
}

/* `variable`, up to any '=', is the name that the user gave, for the error message. */
static ucs_status_t ucs_settings_assign(const ucs_setting_t *field, void *config,
                                        const char *variable, const char *text)
{
    char syntax[UCS_SETTINGS_TEXT_MAX];
    ucs_value_t value;

    if (field->type == UCS_SETTING_TIME && ucs_text_is(text, "auto")) {
        text = field->default_text;
    }

    ucs_status_t status = ucs_value_parse(field->type, field->choices, text, &value);
    if (status != UCS_OK) {
        ucs_error("cannot set %.*s to '%.200s': %s%s", (int)strcspn(variable, "="), variable, text,
                  status == UCS_ERR_INVALID_PARAM ? "expected " : "",
                  status == UCS_ERR_INVALID_PARAM
                      ? ucs_value_syntax(field->type, field->choices, syntax, sizeof(syntax))
                      : ucs_status_string(status));
        return status;
    }

    ucs_value_release(field->type, ucs_settings_at(config, field));
    memcpy(ucs_settings_at(config, field), &value, ucs_value_size(field->type));
    return UCS_OK;
}

/*
 * Finds, for each field, the variable with the highest precedence that sets it. Looping by variable
 * rather than by field keeps this cheap, since few variables begin with `stem`.
 */
static void ucs_settings_choose(const ucs_settings_table_t *table, const char *stem,
                                const char **chosen)
{
    char *const *sources[] = {ucs_config_file_variables(), environ};

    for (int rank = UCS_SETTINGS_MAX_FALLBACKS; rank >= 0; rank--) {
        const char *prefix = ucs_settings_prefix(table, rank);

        for (size_t i = 0; prefix != NULL && i < ucs_array_size(sources); i++) {
            for (char *const *each = sources[i]; each != NULL && *each != NULL; each++) {
                const char *name = ucs_settings_after(ucs_settings_after(*each, stem), prefix);
                const ucs_setting_t *field = ucs_settings_match(table, name);

                if (field != NULL && strchr(name, '=') != NULL) {
                    chosen[field - table->fields] = *each;
                }
            }
        }
    }
}

ucs_status_t ucs_settings_read(const ucs_settings_table_t *table, const char *env_prefix,
                               void *config)
{
    char stem[UCS_SETTINGS_TEXT_MAX];
    size_t count = 0;

    memset(config, 0, table->size);
    ucs_status_t status = ucs_config_file_load();
    if (status != UCS_OK) {
        return status;
    }
    while (table->fields[count].name != NULL) {
        count++;
    }

    const char *chosen[count + 1];
    memset(chosen, 0, sizeof(chosen));
    ucs_settings_choose(table, "UCX_", chosen);
    if (env_prefix != NULL && *env_prefix != '\0') {
        snprintf(stem, sizeof(stem), "%s_UCX_", env_prefix);
        ucs_settings_choose(table, stem, chosen);
    }

    for (size_t i = 0; i < count && status == UCS_OK; i++) {
        const ucs_setting_t *field = &table->fields[i];

        status = chosen[i] != NULL
                     ? ucs_settings_assign(field, config, chosen[i], strchr(chosen[i], '=') + 1)
                     : ucs_settings_assign(field, config, field->name, field->default_text);
    }
    if (status != UCS_OK) {
        ucs_settings_release(table, config);
    }
    return status;
}

ucs_status_t ucs_settings_set(const ucs_settings_table_t *table, void *config, const char *name,
                              const char *text)
{
    const ucs_setting_t *field = ucs_settings_find(table, name);
    char variable[UCS_SETTINGS_TEXT_MAX];

    if (field == NULL) {
        return UCS_ERR_NO_ELEM;
    }
    snprintf(variable, sizeof(variable), "UCX_%s%s", ucs_settings_prefix(table, 0), field->name);
    return ucs_settings_assign(field, config, variable, text);
}

ucs_status_t ucs_settings_get(const ucs_settings_table_t *table, const void *config,
                              const char *name, char *text, size_t max)
{
    const ucs_setting_t *field = ucs_settings_find(table, name);

    if (field == NULL) {
        return UCS_ERR_NO_ELEM;
    }
    return ucs_value_format(field->type, field->choices, ucs_settings_at(config, field), text, max);
}

ucs_status_t ucs_settings_clone(const ucs_settings_table_t *table, const void *config, void *copy)
{
    ucs_status_t status = UCS_OK;

    memcpy(copy, config, table->size);
    for (const ucs_setting_t *field = table->fields; field->name != NULL; field++) {
        /*
         * Clear the field even after a failure, so that the copy never shares the original's
         * memory.
         */
        memset(ucs_settings_at(copy, field), 0, ucs_value_size(field->type));
        if (status == UCS_OK) {
            status = ucs_value_clone(field->type, ucs_settings_at(config, field),
                                     ucs_settings_at(copy, field));
        }
    }
    if (status != UCS_OK) {
        ucs_error("no memory for a copy of the %s configuration", table->title);
        ucs_settings_release(table, copy);
    }
    return status;
}

void ucs_settings_release(const ucs_settings_table_t *table, void *config)
{
    for (const ucs_setting_t *field = table->fields; field->name != NULL; field++) {
        ucs_value_release(field->type, ucs_settings_at(config, field));
    }
}

static bool ucs_settings_is_default(const ucs_setting_t *field, const void *config)
{
    char actual[UCS_SETTINGS_TEXT_MAX], usual[UCS_SETTINGS_TEXT_MAX];
    ucs_value_t value;

    if (ucs_value_parse(field->type, field->choices, field->default_text, &value) != UCS_OK) {
        return false;
    }

    bool same =
        ucs_value_format(field->type, field->choices, &value, usual, sizeof(usual)) == UCS_OK &&
        ucs_value_format(field->type, field->choices, ucs_settings_at(config, field), actual,
                         sizeof(actual)) == UCS_OK &&
        strcmp(actual, usual) == 0;
    ucs_value_release(field->type, &value);
    return same;
}

void ucs_settings_print_doc(FILE *stream, const char *doc, const char *syntax)
{
    fputs("#\n", stream);
    while (doc != NULL && *doc != '\0') {
        int length = strcspn(doc, "\n");

        fprintf(stream, "# %.*s\n", length, doc);
        doc += length + (doc[length] != '\0');
    }
    fprintf(stream, "#\n# syntax:    %s\n", syntax);
}

static void ucs_settings_print_field(const ucs_settings_table_t *table, const ucs_setting_t *field,
                                     const void *config, FILE *stream,
                                     ucs_config_print_flags_t flags)
{
    char syntax[UCS_SETTINGS_TEXT_MAX];

    if (flags & UCS_CONFIG_PRINT_DOC) {
        int count = 0;

        ucs_settings_print_doc(
            stream, field->doc,
            ucs_value_syntax(field->type, field->choices, syntax, sizeof(syntax)));
        for (; count < UCS_SETTINGS_MAX_FALLBACKS && table->fallbacks[count] != NULL; count++) {
            fprintf(stream, "%s UCX_%s%s", count == 0 ? "# inherits: " : ",",
                    table->fallbacks[count], field->name);
        }
        fputs(count > 0 ? "\n#\n" : "#\n", stream);
    }

    if ((flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT) && ucs_settings_is_default(field, config)) {
        fputs("# ", stream);
    }
    fprintf(stream, "UCX_%s%s=", ucs_settings_prefix(table, 0), field->name);
    ucs_value_print(field->type, field->choices, ucs_settings_at(config, field), stream);
    fputs(flags & UCS_CONFIG_PRINT_DOC ? "\n\n" : "\n", stream);
}

void ucs_settings_print(const ucs_settings_table_t *table, const void *config, FILE *stream,
                        const char *title, ucs_config_print_flags_t flags)
{
    if (flags & UCS_CONFIG_PRINT_HEADER) {
        fprintf(stream, "#\n# %s%s\n#\n\n", title != NULL ? title : table->title,
                title != NULL ? "" : " configuration");
    }
    if (flags & UCS_CONFIG_PRINT_CONFIG) {
        for (const ucs_setting_t *field = table->fields; field->name != NULL; field++) {
            ucs_settings_print_field(table, field, config, stream, flags);
        }
    }
}

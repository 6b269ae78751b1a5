/*
 * The table operations of parser.h. Those that look fields up by name share one walk over nested
 * tables.
 */
#include <ucs/config/file.h>
#include <ucs/config/parser.h>
#include <ucs/config/value.h>
#include <ucs/debug/log.h>

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define UCS_CONFIG_NAME_MAX 256
#define UCS_CONFIG_TEXT_MAX 4096

/* A prefix under which a field can be set. The prefix of the enclosing table takes precedence. */
typedef struct ucs_config_scope {
    const char *prefix;
    const struct ucs_config_scope *outer;
} ucs_config_scope_t;

typedef ucs_status_t ucs_config_visit_t(const ucs_config_field_t *field, void *value,
                                        const ucs_config_scope_t *scope, void *arg);

/*
 * Only a table has no write function. Comparing function addresses would not work, since a program
 * may see our functions at the addresses of its own PLT stubs.
 */
static bool ucs_config_is_table(const ucs_config_field_t *field)
{
    return field->parser.write == NULL;
}

/* False for an alias and for a deprecated field. */
static bool ucs_config_owns_value(const ucs_config_field_t *field)
{
    return field->dfl_value != NULL && field->offset != UCS_CONFIG_DEPRECATED_FIELD_OFFSET;
}

/* Visits each field that is not a table, until one visit fails. */
static ucs_status_t ucs_config_walk(void *opts, const ucs_config_field_t *field,
                                    const ucs_config_scope_t *scope, ucs_config_visit_t *visit,
                                    void *arg)
{
    ucs_status_t status = UCS_OK;

    for (; field->name != NULL && status == UCS_OK; field++) {
        void *value = UCS_PTR_BYTE_OFFSET(opts, field->offset);

        if (ucs_config_is_table(field)) {
            status = ucs_config_walk(value, field->parser.arg,
                                     &(ucs_config_scope_t){field->name, scope}, visit, arg);
        } else if (field->offset != UCS_CONFIG_DEPRECATED_FIELD_OFFSET) {
            status =
                visit(field, value, scope != NULL ? scope : &(ucs_config_scope_t){"", NULL}, arg);
        }
    }
    return status;
}

static ucs_status_t ucs_config_walk_from(void *opts, const ucs_config_field_t *fields,
                                         const char *prefix, ucs_config_visit_t *visit, void *arg)
{
    ucs_config_scope_t top = {prefix, NULL};

    return ucs_config_walk(opts, fields, prefix != NULL ? &top : NULL, visit, arg);
}

static ucs_status_t ucs_config_read(const ucs_config_field_t *field, const char *name,
                                    const char *text, void *value)
{
    char syntax[UCS_CONFIG_NAME_MAX] = "";

    if (field->parser.read(text, value, field->parser.arg)) {
        return UCS_OK;
    }
    field->parser.help(syntax, sizeof(syntax) - 1, field->parser.arg);
    ucs_error("cannot set %s to '%.200s': expected %s", name, text, syntax);
    return UCS_ERR_INVALID_PARAM;
}

/* Room for a value whose size only its parser knows. It may hold a list head, so cannot move. */
typedef struct {
    max_align_t room[64];
} ucs_config_scratch_t;

/* Parses the text into scratch space first, so that bad text leaves the old value in place. */
static ucs_status_t ucs_config_replace(const ucs_config_field_t *field, const char *name,
                                       const char *text, void *value)
{
    ucs_config_scratch_t trial = {0};
    ucs_status_t status = ucs_config_read(field, name, text, &trial);

    if (status != UCS_OK) {
        return status;
    }
    field->parser.release(&trial, field->parser.arg);
    field->parser.release(value, field->parser.arg);
    return ucs_config_read(field, name, text, value);
}

static void ucs_config_release_until(void *opts, const ucs_config_field_t *field,
                                     const ucs_config_field_t *end)
{
    for (; field != end && field->name != NULL; field++) {
        if (ucs_config_owns_value(field)) {
            field->parser.release(UCS_PTR_BYTE_OFFSET(opts, field->offset), field->parser.arg);
        }
    }
}

void ucs_config_parser_release_opts(void *opts, ucs_config_field_t *fields)
{
    ucs_config_release_until(opts, fields, NULL);
}

void ucs_config_release_table(void *value, const void *arg)
{
    ucs_config_release_until(value, arg, NULL);
}

ucs_status_t ucs_config_clone_table(const void *value, void *copy, const void *arg)
{
    for (const ucs_config_field_t *field = arg; field->name != NULL; field++) {
        if (!ucs_config_owns_value(field)) {
            continue;
        }

        ucs_status_t status =
            field->parser.clone(UCS_PTR_BYTE_OFFSET(value, field->offset),
                                UCS_PTR_BYTE_OFFSET(copy, field->offset), field->parser.arg);
        if (status != UCS_OK) {
            ucs_config_release_until(copy, arg, field);
            return status;
        }
    }
    return UCS_OK;
}

typedef struct {
    const char *pattern;
    const char *text;
    bool matched;
} ucs_config_assignment_t;

static ucs_status_t ucs_config_assign(const ucs_config_field_t *field, void *value,
                                      const ucs_config_scope_t *scope, void *arg)
{
    ucs_config_assignment_t *assignment = arg;
    char name[UCS_CONFIG_NAME_MAX];

    for (; scope != NULL; scope = scope->outer) {
        snprintf(name, sizeof(name), "%s%s", scope->prefix, field->name);
        if (fnmatch(assignment->pattern, name, 0) == 0) {
            assignment->matched = true;
            return ucs_config_replace(field, name, assignment->text, value);
        }
    }
    return UCS_OK;
}

ucs_status_t ucs_config_parser_set_value(void *opts, ucs_config_field_t *fields, const char *prefix,
                                         const char *name, const char *value)
{
    ucs_config_assignment_t assignment = {name, value, false};
    ucs_status_t status =
        ucs_config_walk_from(opts, fields, prefix, ucs_config_assign, &assignment);

    return assignment.matched ? status : UCS_ERR_NO_ELEM;
}

/* Unlike the other readers, this one changes a struct that is filled already. */
int ucs_config_sscanf_table(const char *text, void *value, const void *arg)
{
    char *copy = strdup(text), *rest = copy;
    bool valid = copy != NULL;

    while (valid && rest != NULL) {
        char *setting = strsep(&rest, ";");
        const char *name = ucs_text_trim(strsep(&setting, "="));

        valid = setting == NULL ? *name == '\0'
                                : ucs_config_parser_set_value(value, (ucs_config_field_t *)arg,
                                                              NULL, name, setting) == UCS_OK;
    }
    free(copy);
    return valid;
}

/* After a failure there is nothing to release. */
static ucs_status_t ucs_config_set_defaults(void *opts, const ucs_config_field_t *fields)
{
    for (const ucs_config_field_t *field = fields; field->name != NULL; field++) {
        void *value = UCS_PTR_BYTE_OFFSET(opts, field->offset);
        const ucs_config_field_t *unfilled = field;
        ucs_status_t status = UCS_OK;

        if (ucs_config_is_table(field)) {
            status = ucs_config_set_defaults(value, field->parser.arg);
            unfilled += status == UCS_OK;
        }
        if (status == UCS_OK && ucs_config_owns_value(field)) {
            status = ucs_config_read(field, field->name, field->dfl_value, value);
        }
        if (status != UCS_OK) {
            ucs_config_release_until(opts, fields, unfilled);
            return status;
        }
    }
    return UCS_OK;
}

static const char *ucs_config_lookup(const char *name)
{
    const char *text = NULL;
    size_t length = strlen(name);

    for (char *const *each = ucs_config_file_variables(); *each != NULL; each++) {
        if (strncmp(*each, name, length) == 0 && (*each)[length] == '=') {
            text = *each + length + 1;
        }
    }
    return getenv(name) ?: text;
}

typedef struct {
    const char *env_prefix;
    bool ignore_errors;
} ucs_config_source_t;

static ucs_status_t ucs_config_apply(const ucs_config_field_t *field, void *value,
                                     const ucs_config_scope_t *scope, void *arg)
{
    const ucs_config_source_t *source = arg;
    char name[UCS_CONFIG_NAME_MAX];
    ucs_status_t status = UCS_OK;

    for (; scope != NULL && (status == UCS_OK || source->ignore_errors); scope = scope->outer) {
        snprintf(name, sizeof(name), "%s%s%s", source->env_prefix, scope->prefix, field->name);

        const char *text = ucs_config_lookup(name);
        if (text != NULL) {
            status = ucs_config_replace(field, name, text, value);
        }
    }
    return source->ignore_errors ? UCS_OK : status;
}

ucs_status_t ucs_config_parser_fill_opts(void *opts, ucs_config_global_list_entry_t *entry,
                                         const char *env_prefix, int ignore_errors)
{
    const char *underscore =
        *env_prefix != '\0' ? memrchr(env_prefix, '_', strlen(env_prefix) - 1) : NULL;
    const char *env_prefixes[] = {underscore != NULL ? underscore + 1 : NULL, env_prefix};
    ucs_status_t status = ucs_config_set_defaults(opts, entry->table);

    if (status != UCS_OK) {
        return status;
    }
    for (int i = underscore != NULL ? 0 : 1; i < 2; i++) {
        status = ucs_config_walk_from(opts, entry->table, entry->prefix, ucs_config_apply,
                                      &(ucs_config_source_t){env_prefixes[i], ignore_errors});
        if (status != UCS_OK) {
            ucs_config_parser_release_opts(opts, entry->table);
            return status;
        }
    }
    entry->flags |= UCS_CONFIG_TABLE_FLAG_LOADED;
    return UCS_OK;
}

typedef struct {
    FILE *stream;
    const char *env_prefix;
    const char *filter;
    ucs_config_print_flags_t flags;
} ucs_config_printer_t;

/* Prints the names that a field inherits its value from, and returns whether there were any. */
static bool ucs_config_print_inherited(const ucs_config_printer_t *printer, const char *name,
                                       const ucs_config_scope_t *scope)
{
    if (scope->outer == NULL) {
        return false;
    }

    bool follows = ucs_config_print_inherited(printer, name, scope->outer);
    if (follows && strcmp(scope->prefix, scope->outer->prefix) == 0) {
        return true;
    }
    fprintf(printer->stream, "%s %s%s%s", follows ? "," : "# inherits: ", printer->env_prefix,
            scope->prefix, name);
    return true;
}

static ucs_status_t ucs_config_print(const ucs_config_field_t *field, void *value,
                                     const ucs_config_scope_t *scope, void *arg)
{
    const ucs_config_printer_t *printer = arg;
    char name[UCS_CONFIG_NAME_MAX], text[UCS_CONFIG_TEXT_MAX] = "";
    bool is_set = false;

    /* After the loop, `name` is the name with the highest precedence. */
    for (const ucs_config_scope_t *each = scope; each != NULL; each = each->outer) {
        snprintf(name, sizeof(name), "%s%s%s", printer->env_prefix, each->prefix, field->name);
        is_set |= ucs_config_lookup(name) != NULL;
    }
    if ((!ucs_config_owns_value(field) && !(printer->flags & UCS_CONFIG_PRINT_HIDDEN)) ||
        (printer->filter != NULL && strstr(name, printer->filter) == NULL)) {
        return UCS_OK;
    }

    if (printer->flags & UCS_CONFIG_PRINT_DOC) {
        field->parser.help(text, sizeof(text) - 1, field->parser.arg);
        ucs_settings_print_doc(printer->stream, field->doc, text);
        fputs(ucs_config_print_inherited(printer, field->name, scope) ? "\n#\n" : "#\n",
              printer->stream);
    }

    text[0] = '\0';
    field->parser.write(text, sizeof(text) - 1, value, field->parser.arg);
    fprintf(printer->stream, "%s%s=%s\n%s",
            (printer->flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT) && !is_set ? "# " : "", name, text,
            printer->flags & UCS_CONFIG_PRINT_DOC ? "\n" : "");
    return UCS_OK;
}

void ucs_config_parser_print_opts(FILE *stream, const char *title, const void *opts,
                                  ucs_config_field_t *fields, const char *table_prefix,
                                  const char *prefix, ucs_config_print_flags_t flags,
                                  const char *filter)
{
    if (flags & UCS_CONFIG_PRINT_HEADER) {
        fprintf(stream, "#\n# %s\n#\n\n", title);
    }
    if (flags & UCS_CONFIG_PRINT_CONFIG) {
        ucs_config_walk_from((void *)opts, fields, table_prefix ?: "", ucs_config_print,
                             &(ucs_config_printer_t){stream, prefix ?: "", filter, flags});
    }
}

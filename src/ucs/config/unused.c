/* Finds the variables that set nothing, and for a misspelt one the name that was meant. */
#include <ucs/config/file.h>
#include <ucs/config/global_opts.h>
#include <ucs/config/settings.h>
#include <ucs/config/ucx_names.h>
#include <ucs/debug/log.h>

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UCS_NAME_MAX 96

/* Moves `word` and `length` over the words of a list. */
#define ucs_for_each_word(word, length, list)                                                      \
    for ((word) = (list); ((length) = strcspn(word, " ")) > 0;                                     \
         (word) += (length) + ((word)[length] == ' '))

/* A search for the name that is nearest to another. Neither has "UCX_" in front. */
typedef struct {
    char wanted[UCS_NAME_MAX]; /* in capitals */
    bool may_lack_prefix;      /* such as "TCP_" */
    int bound;                 /* only a name that is fewer edits away counts */
    char found[UCS_NAME_MAX];
} ucs_name_search_t;

/* How many letters must be added, dropped, changed or swapped; or else at least `bound`. */
static int ucs_edit_distance(const char *a, const char *b, int bound)
{
    for (; *a != '\0' && *a == *b; a++, b++) {
    }
    if (bound <= 1 || *a == '\0' || *b == '\0') {
        return strlen(a) + strlen(b);
    }

    const char *const edits[][2] = {{a + 1, b}, {a, b + 1}, {a + 1, b + 1}, {a + 2, b + 2}};
    for (int i = 0; i < 3 + (a[0] == b[1] && a[1] == b[0]); i++) {
        bound = ucs_min(bound, 1 + ucs_edit_distance(edits[i][0], edits[i][1], bound - 1));
    }
    return bound;
}

/* Most searches are for an exact name, and can skip all the names that have another prefix. */
static bool ucs_name_may_follow(const ucs_name_search_t *search, const char *prefix, size_t length)
{
    return search->bound > 1 || search->may_lack_prefix ||
           strncmp(search->wanted, prefix, length) == 0;
}

static void ucs_name_consider(ucs_name_search_t *search, const char *prefix, size_t prefix_length,
                              const char *name, size_t length)
{
    char whole[UCS_NAME_MAX];

    if (prefix_length + length < sizeof(whole)) {
        *(char *)mempcpy(mempcpy(whole, prefix, prefix_length), name, length) = '\0';

        int distance = search->may_lack_prefix && strcmp(search->wanted, whole + prefix_length) == 0
                           ? 0
                           : ucs_edit_distance(search->wanted, whole, search->bound);
        if (distance < search->bound) {
            search->bound = distance;
            memcpy(search->found, whole, sizeof(whole));
        }
    }
}

/* Returns whether the exact name was found. The most general prefix of a table comes first. */
static bool ucs_name_search_ours(ucs_name_search_t *search, const ucs_settings_catalog_t *catalog)
{
    for (unsigned i = 0; i < catalog->table_count; i++) {
        const ucs_settings_table_t *table = catalog->tables[i];

        for (int rank = UCS_SETTINGS_MAX_FALLBACKS; table != NULL && rank >= 0; rank--) {
            const char *prefix = ucs_settings_prefix(table, rank);

            if (prefix == NULL || !ucs_name_may_follow(search, prefix, strlen(prefix))) {
                continue;
            }
            for (const ucs_setting_t *field = table->fields; field->name != NULL; field++) {
                ucs_name_consider(search, prefix, strlen(prefix), field->name, strlen(field->name));
            }
        }
    }
    for (const char *at = catalog->printed; at != NULL && (at = strstr(at, "UCX_")) != NULL;
         at = strchr(at, '\n')) {
        ucs_name_consider(search, "", 0, at + 4, strcspn(at + 4, "="));
    }
    if (ucs_global_opts_get_value(search->wanted, NULL, 0) == UCS_OK) {
        ucs_name_consider(search, "", 0, search->wanted, strlen(search->wanted));
    }
    return search->bound == 0;
}

static bool ucs_name_search_ucx(ucs_name_search_t *search)
{
    const char *prefix, *name;
    size_t prefix_length, length;

    for (size_t i = 0; i < ucs_array_size(ucs_ucx_families); i++) {
        ucs_for_each_word (prefix, prefix_length, ucs_ucx_families[i].prefixes) {
            if (!ucs_name_may_follow(search, prefix + 4, prefix_length - 4)) {
                continue;
            }
            ucs_for_each_word (name, length, ucs_ucx_families[i].names) {
                ucs_name_consider(search, prefix + 4, prefix_length - 4, name, length);
            }
        }
    }
    return search->bound == 0;
}

static bool ucs_name_is_of_absent_module(const char *name, const ucs_settings_catalog_t *catalog)
{
    const char *module;
    size_t length;

    ucs_for_each_word (module, length, ucs_ucx_modules) {
        bool is_absent = strncmp(name, module, length) == 0;

        for (unsigned i = 0; is_absent && i < catalog->table_count; i++) {
            for (int rank = 0; catalog->tables[i] && rank <= UCS_SETTINGS_MAX_FALLBACKS; rank++) {
                is_absent &= strncmp(ucs_settings_prefix(catalog->tables[i], rank) ?: "", module,
                                     length) != 0;
            }
        }
        if (is_absent) {
            return true;
        }
    }
    return false;
}

static ucs_name_search_t ucs_name_search(const char *name, bool may_lack_prefix)
{
    ucs_name_search_t search = {.may_lack_prefix = may_lack_prefix, .bound = 1};

    for (size_t i = 0; name[i] != '\0' && i < UCS_NAME_MAX - 1; i++) {
        search.wanted[i] = name[i] >= 'a' && name[i] <= 'z' ? name[i] - 'a' + 'A' : name[i];
    }
    return search;
}

/* `variable` should be `stem` and then `name`. If `is_bare`, a table's prefix is optional. */
static void ucs_name_check(const ucs_settings_catalog_t *catalog, const char *variable,
                           const char *stem, const char *name, bool is_bare,
                           ucs_settings_unused_cb_t report, void *arg)
{
    name = ucs_settings_unalias(name);

    ucs_name_search_t search = ucs_name_search(name, is_bare);
    ucs_settings_unused_t unused = {.name = variable};
    bool has_stem = strncmp(variable, stem, strlen(stem)) == 0;
    bool is_well_formed = has_stem && strcmp(name, search.wanted) == 0;
    char suggestion[2 * UCS_NAME_MAX];

    if (ucs_name_search_ours(&search, catalog)) {
        if (is_well_formed) {
            return;
        }
    } else if (!has_stem) {
        return; /* the variable belongs to another program */
    } else if (ucs_name_is_of_absent_module(name, catalog) || ucs_name_search_ucx(&search)) {
        unused.is_known = is_well_formed;
    } else {
        search.may_lack_prefix = true;
        search.bound = ucs_min(2 + (int)strlen(name) / 8, 4);
        (void)(ucs_name_search_ours(&search, catalog) || ucs_name_search_ucx(&search));
    }

    if (!unused.is_known && search.found[0] != '\0') {
        snprintf(suggestion, sizeof(suggestion), "%s%s", stem, search.found);
        unused.suggestion = suggestion;
    }
    report(&unused, arg);
}

void ucs_settings_check_name(const ucs_settings_catalog_t *catalog, const char *name,
                             ucs_settings_unused_cb_t report, void *arg)
{
    ucs_name_check(catalog, name, "", name, true, report, arg);
}

static bool ucs_name_is_location(const char *variable)
{
    const char *word;
    size_t length;

    ucs_for_each_word (word, length, ucs_ucx_locations) {
        if (strncmp(variable, word, length) == 0 && variable[length] == '=') {
            return true;
        }
    }
    return false;
}

static bool ucs_name_is_among(const char *variable, char *const *variables)
{
    size_t length = strcspn(variable, "=") + 1;

    while (variables != NULL && *variables != NULL && strncmp(*variables, variable, length) != 0) {
        variables++;
    }
    return variables != NULL && *variables != NULL;
}

void ucs_settings_find_unused(const ucs_settings_catalog_t *catalog, const char *env_prefix,
                              ucs_settings_unused_cb_t report, void *arg)
{
    char *const *file = ucs_config_file_variables(), *const * sources[] = {file, environ};
    char prefixed[UCS_NAME_MAX], variable[2 * UCS_NAME_MAX];

    snprintf(prefixed, sizeof(prefixed), "%s_UCX_", env_prefix ?: "");
    for (int is_environ = 0; is_environ < 2; is_environ++) {
        for (char *const *each = sources[is_environ]; each != NULL && *each != NULL; each++) {
            const char *stem =
                env_prefix && strncmp(*each, prefixed, strlen(prefixed)) == 0 ? prefixed : "UCX_";
            size_t skip = strncasecmp(*each, stem, strlen(stem)) == 0 ? strlen(stem) : 0;

            /* In a file, a name without "UCX_" may be a setting whose "UCX_" was forgotten. */
            if ((skip == 0 && is_environ) || ucs_name_is_location(*each) ||
                ucs_name_is_among(*each, is_environ ? file : each + 1)) {
                continue;
            }
            snprintf(variable, sizeof(variable), "%.*s", (int)strcspn(*each, "="), *each);
            ucs_name_check(catalog, variable, stem, variable + skip, false, report, arg);
        }
    }
}

/* The variables that have been logged. A process with many contexts says each thing once. */
static void *ucs_logged_names;

static void UCS_F_DTOR ucs_logged_names_free(void)
{
    tdestroy(ucs_logged_names, free);
    ucs_logged_names = NULL;
}

static bool ucs_name_is_new(const char *name)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    char *copy = strdup(name), **entry;

    pthread_mutex_lock(&lock);
    entry = copy != NULL ? tsearch(copy, &ucs_logged_names, (__compar_fn_t)strcmp) : NULL;
    bool is_new = entry != NULL && *entry == copy;
    pthread_mutex_unlock(&lock);
    if (!is_new) {
        free(copy);
    }
    return is_new;
}

void ucs_settings_log_unused(const ucs_settings_unused_t *unused, void *arg)
{
    if (unused->is_known) {
        if (ucs_log_is_enabled(UCS_LOG_LEVEL_INFO) && ucs_name_is_new(unused->name)) {
            ucs_info("%s is a setting of UCX that has no effect on Laneway", unused->name);
        }
    } else if (ucs_global_opts.warn_unused_env_vars && ucs_name_is_new(unused->name)) {
        ucs_warn("%s is not a setting%s%s%s (UCX_WARN_UNUSED_ENV_VARS=n silences this)",
                 unused->name, unused->suggestion != NULL ? ": did you mean " : "",
                 unused->suggestion ?: ": ucx_info -c lists them",
                 unused->suggestion != NULL ? "?" : "");
    }
}

/* Finds and reads the ucx.conf files. What they hold is constant from then until unloading. */
#include <ucs/config/file.h>
#include <ucs/config/value.h>
#include <ucs/debug/log.h>

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* The build passes the folder that configure chose. */
#ifndef UCS_CONFIG_DIR
#define UCS_CONFIG_DIR "/etc/ucx"
#endif

static struct {
    pthread_once_t once;
    char **variables;
    size_t count;
} ucs_conf = {.once = PTHREAD_ONCE_INIT};

static void ucs_config_file_add(const char *name, const char *value)
{
    char **variables = realloc(ucs_conf.variables, (ucs_conf.count + 2) * sizeof(*variables));

    if (variables != NULL) {
        ucs_conf.variables = variables;
    }
    if (variables != NULL && asprintf(&variables[ucs_conf.count], "%s=%s", name, value) >= 0) {
        ucs_conf.count++;
    } else {
        ucs_error("out of memory for %s of ucx.conf", name);
    }
    if (variables != NULL) {
        variables[ucs_conf.count] = NULL;
    }
}

/* Takes the quotes off a value, or else a comment: a # or ; that follows white space. */
static const char *ucs_config_file_unwrap(char *value)
{
    char *start = value + strspn(value, " \t");
    char *close = *start == '"' || *start == '\'' ? strchr(start + 1, *start) : NULL;

    if (close != NULL) {
        *close = '\0';
        return start + 1;
    }
    for (char *at = value; *at != '\0'; at++) {
        if ((*at == ' ' || *at == '\t') && (at[1] == '#' || at[1] == ';')) {
            *at = '\0';
            break;
        }
    }
    return ucs_text_trim(start);
}

/*
 * Returns whether the line makes sense. A name of several words, such as "CPU model", confines the
 * rest of its [section] to certain machines. Those sections tune UCX's internals, so we skip them.
 */
static bool ucs_config_file_parse_line(char *line, bool *skipping)
{
    if (*line == '[') {
        *skipping = false;
    }
    if (*line == '\0' || strchr("#;[", *line) != NULL) {
        return true;
    }
    if (strncmp(line, "export ", 7) == 0) {
        line += 7;
    }

    const char *name = ucs_text_trim(strsep(&line, "="));
    if (line == NULL || *name == '\0') {
        return false;
    }
    *skipping |= strchr(name, ' ') != NULL;
    if (!*skipping) {
        ucs_config_file_add(name, ucs_config_file_unwrap(line));
    }
    return true;
}

/* Fills in where libucs is loaded, which is where the texts of its statuses lie. */
static bool ucs_config_file_find_libucs(Dl_info *libucs)
{
    return dladdr(ucs_status_string(UCS_OK), libucs) != 0;
}

static bool ucs_config_file_is_in_libucs(void)
{
    Dl_info libucs, self;

    return ucs_config_file_find_libucs(&libucs) && dladdr(&ucs_conf, &self) != 0 &&
           self.dli_fbase == libucs.dli_fbase;
}

static void ucs_config_file_read(const char *directory)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    char path[PATH_MAX], *line = NULL;
    bool skipping = false;
    size_t capacity = 0;
    struct stat info;

    /* Opening a pipe of that name would block. */
    if (directory == NULL || snprintf(path, sizeof(path), "%s/ucx.conf", directory) >= PATH_MAX ||
        stat(path, &info) != 0 || !S_ISREG(info.st_mode)) {
        return;
    }

    FILE *file = fopen(path, "re");
    if (file == NULL) {
        ucs_warn("cannot read %s: %m", path);
        return;
    }
    for (unsigned number = 1; getline(&line, &capacity, file) >= 0; number++) {
        char *start = line + (strncmp(line, byte_order_mark, 3) == 0 ? 3 : 0);

        /* Every library reads the file, and one complaint is enough. */
        if (!ucs_config_file_parse_line(ucs_text_trim(start), &skipping) &&
            ucs_config_file_is_in_libucs()) {
            ucs_warn("%s:%u: ignoring a line that is not NAME=value", path, number);
        }
    }
    free(line);
    fclose(file);
}

static void ucs_config_file_read_all(void)
{
    char beside_library[PATH_MAX];
    Dl_info library;

    ucs_config_file_read(UCS_CONFIG_DIR);

    /* An installation that has been moved keeps its file. */
    if (ucs_config_file_find_libucs(&library) && strchr(library.dli_fname, '/') != NULL) {
        snprintf(beside_library, sizeof(beside_library), "%.*s/../etc/ucx",
                 (int)(strrchr(library.dli_fname, '/') - library.dli_fname), library.dli_fname);
        ucs_config_file_read(beside_library);
    }

    ucs_config_file_read(getenv("HOME"));
    ucs_config_file_read(getenv("UCX_CONFIG_DIR"));
    ucs_config_file_read(".");
}

char *const *ucs_config_file_variables(void)
{
    static char *const none[] = {NULL};

    pthread_once(&ucs_conf.once, ucs_config_file_read_all);
    return ucs_conf.variables != NULL ? ucs_conf.variables : none;
}

static void UCS_F_DTOR ucs_config_file_forget(void)
{
    while (ucs_conf.count > 0) {
        free(ucs_conf.variables[--ucs_conf.count]);
    }
    free(ucs_conf.variables);
    ucs_conf.variables = NULL;
}

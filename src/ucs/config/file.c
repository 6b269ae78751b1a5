/* Finds and reads the ucx.conf files. Their variables are kept until the process exits. */
#include <ucs/config/file.h>
#include <ucs/config/machine.h>
#include <ucs/config/value.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* The build passes the folder that configure chose. */
#ifndef UCS_CONFIG_DIR
#define UCS_CONFIG_DIR "/etc/ucx"
#endif

static struct {
    pthread_mutex_t lock;
    bool is_read;
    bool is_library_loaded; /* the constructor of libucs has finished */
    int shortage;           /* an errno if memory or descriptors ran out during this reading */
    char **variables;
    size_t count;
    struct stat files[5]; /* those read so far; two folders may lead to the same file */
    unsigned file_count;
} ucs_conf = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void ucs_config_file_add(const char *name, const char *value)
{
    char **variables = realloc(ucs_conf.variables, (ucs_conf.count + 2) * sizeof(*variables));

    if (variables != NULL) {
        ucs_conf.variables = variables;
    }
    if (variables != NULL && asprintf(&variables[ucs_conf.count], "%s=%s", name, value) >= 0) {
        ucs_conf.count++;
    } else {
        ucs_conf.shortage = ENOMEM;
    }
    if (variables != NULL) {
        variables[ucs_conf.count] = NULL;
    }
}

/* Removes the quotes around a value, or else a trailing comment: a # or ; after white space. */
static const char *ucs_config_file_unwrap(char *value)
{
    char *start = value + strspn(value, " \t");
    char *close = *start == '"' || *start == '\'' ? strchr(start + 1, *start) : NULL;

    if (close != NULL && strchr("#;", close[1 + strspn(close + 1, " \t")]) != NULL) {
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
 * Returns whether the line is valid. A condition, such as "CPU model=Milan", confines the rest of
 * its [section] to the machines that match it.
 */
static bool ucs_config_file_parse_line(char *line, bool *skipping)
{
    char fact[UCS_MACHINE_FACT_MAX];

    if (*line == '[') {
        *skipping = false;
    }
    if (*line == '\0' || strchr("#;[", *line) != NULL) {
        return true;
    }
    if (strncmp(line, "export", 6) == 0 && (line[6] == ' ' || line[6] == '\t')) {
        line += 7;
    }

    const char *name = ucs_text_trim(strsep(&line, "=:"));
    if (line == NULL || *name == '\0') {
        return false;
    }
    if (ucs_machine_fact(name, fact)) {
        *skipping |= fnmatch(ucs_config_file_unwrap(line), fact, FNM_CASEFOLD) != 0;
        return true;
    }
    for (const char *at = name; *at != '\0'; at++) {
        if (*at <= ' ' || *at > 'z' || *at == '"' || *at == '\'') {
            return false;
        }
    }
    if (!*skipping) {
        ucs_config_file_add(name, ucs_config_file_unwrap(line));
    }
    return true;
}

/*
 * Converts the encodings and line ends of common editors to plain lines that end with \n, in place.
 * Dropping the NUL bytes turns UTF-16 of either byte order into ASCII. `text` has room for a NUL
 * after `length` bytes.
 */
static void ucs_config_file_normalise(char *text, size_t length)
{
    static const char *const changes[][2] = {
        {"\xef\xbb\xbf", ""},   {"\xff\xfe", ""},      {"\xfe\xff", ""}, /* byte-order marks */
        {"\r\n", "\n"},         {"\r", "\n"},          {"\xc2\xa0", " "},
        {"\xe2\x80\x9c", "\""}, {"\xe2\x80\x9d", "\""} /* curly quotes */
    };
    char *to = text;

    for (size_t i = 0; i < length; i++) {
        *to = text[i];
        to += *to != '\0';
    }
    *to = '\0';
    for (to = text; *text != '\0';) {
        size_t i = 0;

        while (
            i < ucs_array_size(changes) &&
            (*text != *changes[i][0] || strncmp(text, changes[i][0], strlen(changes[i][0])) != 0)) {
            i++;
        }
        if (i == ucs_array_size(changes)) {
            *to++ = *text++;
        } else {
            to = mempcpy(to, changes[i][1], strlen(changes[i][1]));
            text += strlen(changes[i][0]);
        }
    }
    *to = '\0';
}

static void ucs_config_file_read(const char *directory)
{
    struct stat *info = &ucs_conf.files[ucs_conf.file_count];
    char path[PATH_MAX];

    if (directory == NULL || snprintf(path, sizeof(path), "%s/ucx.conf", directory) >= PATH_MAX) {
        return;
    }
    if (stat(path, info) != 0) {
        ucs_conf.shortage = ucs_errno_is_shortage(errno) ? errno : ucs_conf.shortage;
        return;
    }
    if (!S_ISREG(info->st_mode)) { /* opening a pipe of that name would block */
        return;
    }

    /* A bad line is reported once: at load time, and for the first folder that holds the file. */
    bool may_warn = !ucs_conf.is_library_loaded, skipping = false;
    for (const struct stat *other = ucs_conf.files; other < info; other++) {
        may_warn &= other->st_dev != info->st_dev || other->st_ino != info->st_ino;
    }
    ucs_conf.file_count++;

    char *text = malloc(info->st_size + 1), *rest = text;
    FILE *file = text != NULL ? fopen(path, "re") : NULL;
    if (file != NULL) {
        ucs_config_file_normalise(text, fread(text, 1, info->st_size, file));
        fclose(file);
        for (unsigned number = 1; rest != NULL; number++) {
            if (!ucs_config_file_parse_line(ucs_text_trim(strsep(&rest, "\n")), &skipping) &&
                may_warn) {
                ucs_warn("%s:%u: ignoring a line that is not NAME=value", path, number);
            }
        }
    } else if (ucs_errno_is_shortage(errno)) {
        ucs_conf.shortage = errno;
    } else if (may_warn) {
        ucs_warn("cannot read %s: %m", path);
    }
    free(text);
}

static void ucs_config_file_read_all(void)
{
    char beside_library[PATH_MAX];
    Dl_info library;

    ucs_config_file_read(UCS_CONFIG_DIR);

    /* Look relative to libucs too, so that an installation finds its file after being moved. */
    if (dladdr(&ucs_conf, &library) != 0 && strchr(library.dli_fname, '/') != NULL) {
        snprintf(beside_library, sizeof(beside_library), "%.*s/../etc/ucx",
                 (int)(strrchr(library.dli_fname, '/') - library.dli_fname), library.dli_fname);
        ucs_config_file_read(beside_library);
    }

    ucs_config_file_read(getenv("HOME"));
    ucs_config_file_read(getenv("UCX_CONFIG_DIR"));
    ucs_config_file_read(".");
}

static void UCS_F_DTOR ucs_config_file_forget(void)
{
    while (ucs_conf.count > 0) {
        free(ucs_conf.variables[--ucs_conf.count]);
    }
    free(ucs_conf.variables);
    ucs_conf.variables = NULL;
}

void ucs_config_file_library_loaded(void)
{
    ucs_config_file_forget();
    ucs_conf.is_read = false;
    ucs_conf.is_library_loaded = true;
}

ucs_status_t ucs_config_file_load(void)
{
    if (__atomic_load_n(&ucs_conf.is_read, __ATOMIC_ACQUIRE)) { /* pairs with the store below */
        return UCS_OK;
    }

    pthread_mutex_lock(&ucs_conf.lock);
    if (!ucs_conf.is_read) {
        ucs_config_file_forget();
        ucs_conf.shortage = ucs_conf.file_count = 0;
        ucs_config_file_read_all();
        __atomic_store_n(&ucs_conf.is_read, ucs_conf.shortage == 0, __ATOMIC_RELEASE);
    }
    int shortage = ucs_conf.shortage;
    pthread_mutex_unlock(&ucs_conf.lock);
    return shortage == 0 ? UCS_OK : ucs_sys_cannot("read ucx.conf", shortage);
}

char *const *ucs_config_file_variables(void)
{
    static char *const none[] = {NULL};

    return ucs_config_file_load() == UCS_OK && ucs_conf.variables != NULL ? ucs_conf.variables
                                                                          : none;
}

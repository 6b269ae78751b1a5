/* Formats and writes log lines. It takes no lock, so any thread may log at any time. */
#include <ucs/config/value.h>
#include <ucs/debug/log.h>
#include <ucs/debug/log_file.h>

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define UCS_LOG_MAX_HANDLERS 32

/* The longest write to a pipe that is atomic. */
#define UCS_LOG_LINE_MAX PIPE_BUF

static struct {
    int fd;
    int file_fd; /* never closed, since another thread may be about to write to it */
    unsigned num_threads;
    unsigned num_handlers; /* counts those beyond the array too, so that pops match pushes */
    ucs_log_func_t handlers[UCS_LOG_MAX_HANDLERS];
} ucs_logger = {.fd = STDOUT_FILENO, .file_fd = -1};

/* Appends what %`code` stands for, if anything. */
static bool ucs_log_expand_code(char code, char *path, size_t max)
{
    time_t now = time(NULL);
    struct tm local;
    char when[32];

    switch (code) {
    case 'h':
        ucs_text_append(path, max, "%s", ucs_sys_host_name());
        return true;
    case 'p':
    case 'i':
        ucs_text_append(path, max, "%u", code == 'p' ? (unsigned)getpid() : geteuid());
        return true;
    case 'c':
        ucs_text_append(path, max, "%02d", sched_getcpu());
        return true;
    case 'e':
    case 'u':
        ucs_text_append(path, max, "%s", code == 'e' ? program_invocation_short_name : getenv("USER") ?: "");
        return true;
    case 't':
        strftime(when, sizeof(when), "%F-%H-%M-%S", localtime_r(&now, &local));
        ucs_text_append(path, max, "%s", when);
        return true;
    default:
        return false;
    }
}

static void ucs_log_expand_name(const char *name, char *path, size_t max)
{
    for (path[0] = '\0'; *name != '\0'; name++) {
        if (*name == '%' && ucs_log_expand_code(name[1], path, max)) {
            name++;
        } else {
            ucs_text_append(path, max, "%c", *name);
        }
    }
}

void ucs_log_file_open(const char *name)
{
    char path[PATH_MAX];
    int fd;

    if (*name == '\0' || strcmp(name, "stdout") == 0) {
        fd = STDOUT_FILENO;
    } else if (strcmp(name, "stderr") == 0) {
        fd = STDERR_FILENO;
    } else {
        ucs_log_expand_name(name + (strncmp(name, "file:", 5) == 0 ? 5 : 0), path, sizeof(path));

        /* Appending lets the processes of a job share one file. */
        fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
        if (fd < 0) {
            ucs_error("cannot open UCX_LOG_FILE '%s': %m", path);
            return;
        }
        if (ucs_logger.file_fd >= 0 && dup3(fd, ucs_logger.file_fd, O_CLOEXEC) >= 0) {
            close(fd);
            fd = ucs_logger.file_fd;
        }
        ucs_logger.file_fd = fd;
    }
    __atomic_store_n(&ucs_logger.fd, fd, __ATOMIC_RELAXED);
}

/* Threads are numbered in the order in which they first log. */
static unsigned ucs_log_thread_index(void)
{
    static __thread unsigned number;

    if (number == 0) {
        number = __atomic_add_fetch(&ucs_logger.num_threads, 1, __ATOMIC_RELAXED);
    }
    return number - 1;
}

/*
 * Appends the message to the prefix that is in `line`, and writes the result as exactly one line.
 */
static void ucs_log_write(int fd, char line[UCS_LOG_LINE_MAX], const char *format, va_list args)
{
    size_t length = strlen(line);

    vsnprintf(line + length, UCS_LOG_LINE_MAX - length, format, args);
    length = strlen(line);
    while (length > 0 && line[length - 1] == '\n') {
        line[--length] = '\0';
    }
    for (char *at = line; (at = strpbrk(at, "\r\n")) != NULL;) {
        *at = ' ';
    }
    line[length] = '\n';
    (void)TEMP_FAILURE_RETRY(write(fd, line, length + 1));
}

void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *comp_conf, const char *format, ...)
{
    /* Pairs with the release in ucs_log_push_handler. */
    unsigned depth = __atomic_load_n(&ucs_logger.num_handlers, __ATOMIC_ACQUIRE);
    ucs_log_func_rc_t verdict = UCS_LOG_FUNC_RC_CONTINUE;
    char text[UCS_LOG_LINE_MAX];
    int saved_errno = errno;
    struct timespec now;
    va_list args;

    for (depth = ucs_min(depth, (unsigned)UCS_LOG_MAX_HANDLERS);
         depth > 0 && verdict == UCS_LOG_FUNC_RC_CONTINUE; depth--) {
        va_start(args, format);
        verdict =
            ucs_logger.handlers[depth - 1](file, line, function, level, comp_conf, format, args);
        va_end(args);
        errno = saved_errno;
    }

    if (verdict == UCS_LOG_FUNC_RC_CONTINUE &&
        (comp_conf->file_filter == NULL || fnmatch(comp_conf->file_filter, file, 0) == 0)) {
        clock_gettime(CLOCK_REALTIME, &now);
        snprintf(text, sizeof(text), "[%ld.%06ld] [%s:%-5d:%u] %17s:%-4u %-4.16s %-5s ", now.tv_sec,
                 now.tv_nsec / 1000, ucs_sys_host_name(), getpid(), ucs_log_thread_index(),
                 basename(file), line, comp_conf->name, ucs_log_level_names[level]);
        errno = saved_errno;
        va_start(args, format);
        ucs_log_write(__atomic_load_n(&ucs_logger.fd, __ATOMIC_RELAXED), text, format, args);
        va_end(args);
    }
    errno = saved_errno;
}

void ucs_log_push_handler(ucs_log_func_t handler)
{
    unsigned depth = ucs_logger.num_handlers;

    if (depth < UCS_LOG_MAX_HANDLERS) {
        ucs_logger.handlers[depth] = handler;
    }
    __atomic_store_n(&ucs_logger.num_handlers, depth + 1, __ATOMIC_RELEASE);
}

void ucs_log_pop_handler(void)
{
    if (ucs_logger.num_handlers > 0) {
        __atomic_sub_fetch(&ucs_logger.num_handlers, 1, __ATOMIC_RELAXED);
    }
}

void ucs_log_fatal_error(const char *format, ...)
{
    char text[UCS_LOG_LINE_MAX];
    va_list args;

    snprintf(text, sizeof(text), "[%s:%d] ", ucs_sys_host_name(), getpid());
    va_start(args, format);
    ucs_log_write(STDERR_FILENO, text, format, args);
    va_end(args);
    abort();
}

/* ucx_info: reads the options, then prints each topic that they ask for. */
#include <tools/info/info.h>

#include <uct/api/uct.h>

#include <errno.h>
#include <getopt.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *name;
    char letter;         /* 0 if it has none */
    const char *value;   /* NULL for a flag */
    void (*print)(void); /* NULL unless it is a topic */
    const char *help;
} info_option_t;

static void info_print_help(void);

/* Topics are printed in this order. */
static const info_option_t info_table[] = {
    {"help", 'h', NULL, info_print_help, "this help"},
    {"version", 'v', NULL, info_print_version, "the versions, and the library that was loaded"},
    {"system", 's', NULL, info_print_system, "this system"},
    {"memcpy", 'M', NULL, info_print_copy_speed, "how fast it copies memory"},
    {"build", 'b', NULL, info_print_build, "how the library was built"},
    {"types", 'y', NULL, info_print_types, "the sizes of its public types"},
    {"devices", 'd', NULL, info_print_devices, "memory domains, transports and devices"},
    {"topology", 'T', NULL, info_print_topology, "the distances between devices"},
    {"config", 'c', NULL, info_print_config, "all settings, with their present values"},
    {"full", 'f', NULL, info_print_config, "the same, each with its meaning"},
    {"memory", 'm', "SIZE[,TYPE]", info_print_memory,
     "how UCP allocates and maps so much memory (host)"},
    {"context", 'p', NULL, info_print_context, "a UCP context (-m, -p, -w and -e need -u)"},
    {"worker", 'w', NULL, info_print_worker, "a UCP worker"},
    {"endpoint", 'e', NULL, info_print_endpoint, "a UCP endpoint"},
    {"explain", 0, "OPERATION SIZE", info_print_explanation,
     "\neach protocol's estimate, and why it wins, loses or is refused. OPERATION is\n"
     "tag, am, sync, put or get, then any of ,multi or ,fast; ,iov or ,memh;\n"
     "and a type of memory, such as ,cuda"},
    {"calibrate", 0, NULL, info_print_calibration, "this host's costs, as lines for ucx.conf"},
    {"doctor", 0, NULL, info_print_diagnosis,
     "what is wrong with this host or these settings, and the cure"},

    {"transport", 't', "NAME", NULL, "with -d: this transport only"},
    {"device-type", 'D', "TYPE", NULL, "with -d and UCP: only shm, net or self devices (all)"},
    {"filter", 'F', "TEXT", NULL, "with -c: only settings that have TEXT in their name"},
    {"comment", 'C', NULL, NULL, "with -c: comment out values that are the default"},
    {"all", 'a', NULL, NULL, "with -c: hidden settings too"},
    {"features", 'u', "LETTERS", NULL,
     "UCP features: t tags, m active messages, s streams, r remote memory,\n"
     "a atomics, x exported memory, d devices; also w wake-up, e error handling"},
    {"endpoints", 'n', "COUNT", NULL, "the number of endpoints that UCP should expect"},
    {"processes", 'N', "COUNT", NULL, "the number of processes on this host that it should expect"},
    {"peer", 'P', "PLACE", NULL,
     "with -e or --explain: self, intra (this host) or inter (another) (self)"},
    {"address", 'A', "IP", NULL, "with -e: connect through a listener on this local address"},
    {"ipv6", '6', NULL, NULL, "with -A: the address is IPv6"},
};

#define INFO_OPTION_COUNT ucs_array_size(info_table)

/* What getopt_long() returns for the long name of row 0; beyond any letter. */
#define INFO_FIRST_ROW 256

static const char *info_values[INFO_OPTION_COUNT];
static const char *info_second_value;

void info_fail(const char *format, ...)
{
    va_list args;

    fflush(stdout);
    fputs("ucx_info: ", stderr);
    va_start(args, format);
    vfprintf(stderr, format, args);
    va_end(args);
    fputc('\n', stderr);
    exit(EXIT_FAILURE);
}

void info_check(ucs_status_t status, const char *action)
{
    if (status != UCS_OK) {
        info_fail("cannot %s: %s", action, ucs_status_string(status));
    }
}

FILE *info_open_text(char **text, size_t *length)
{
    FILE *stream = open_memstream(text, length);

    info_check(stream != NULL ? UCS_OK : UCS_ERR_NO_MEMORY, "gather text");
    return stream;
}

void info_close_text(FILE *stream)
{
    info_check(fclose(stream) == 0 ? UCS_OK : UCS_ERR_NO_MEMORY, "gather text");
}

const char *info_option(const char *name)
{
    for (size_t i = 0; i < INFO_OPTION_COUNT; i++) {
        if (strcmp(info_table[i].name, name) == 0) {
            return info_values[i];
        }
    }
    info_fail("there is no option --%s", name);
}

const char *info_second_word(void)
{
    return info_second_value;
}

uint64_t info_choose(char letter, const char *text, const info_choice_t *choices)
{
    for (; choices->name != NULL; choices++) {
        if (text == NULL || strcmp(text, choices->name) == 0) {
            return choices->value;
        }
    }
    info_fail("-%c does not take '%s'; see -h", letter, text);
}

unsigned info_device_types(void)
{
    static const info_choice_t sets[] = {
        {"all", UCS_BIT(UCT_DEVICE_TYPE_LAST) - 1},
        {"shm", UCS_BIT(UCT_DEVICE_TYPE_SHM)},
        {"net", UCS_BIT(UCT_DEVICE_TYPE_NET)},
        {"self", UCS_BIT(UCT_DEVICE_TYPE_SELF)},
        {0},
    };

    return info_choose('D', info_option("device-type"), sets);
}

static void info_print_help(void)
{
    puts("Usage: ucx_info TOPIC... [options]\n\nTopics:");
    for (const info_option_t *row = info_table; row < info_table + INFO_OPTION_COUNT; row++) {
        int used;

        if (row->print == NULL && row[-1].print != NULL) {
            puts("\nOptions:");
        }
        used = row->letter != 0 ? printf("  -%c, ", row->letter) : printf("%6s", "");
        used += printf("--%s %s", row->name, row->value ?: "");
        for (const char *line = row->help, *end = line; *end != '\0'; line = end + 1, used = 0) {
            end = strchrnul(line, '\n');
            printf("%*s %.*s\n", ucs_max(25 - used, 0), "", (int)(end - line), line);
        }
    }
}

static void info_parse(int argc, char **argv)
{
    struct option words[INFO_OPTION_COUNT + 1] = {0};
    char letters[2 * INFO_OPTION_COUNT + 2] = ":";
    char *end = letters + 1;
    int found;

    for (size_t i = 0; i < INFO_OPTION_COUNT; i++) {
        const info_option_t *row = &info_table[i];
        bool has_value = row->value != NULL;

        words[i] = (struct option){row->name, has_value, NULL, INFO_FIRST_ROW + (int)i};
        if (row->letter != 0) {
            end += sprintf(end, "%c%s", row->letter, has_value ? ":" : "");
        }
    }

    while ((found = getopt_long(argc, argv, letters, words, NULL)) != -1) {
        if (found == ':' || found == '?') {
            char letter[] = {'-', (char)optopt, '\0'};

            info_fail("option %s %s; see -h",
                      optopt == 0 || optopt >= INFO_FIRST_ROW ? argv[optind - 1] : letter,
                      found == ':' ? "needs a value" : "is not supported");
        }
        for (size_t i = 0; i < INFO_OPTION_COUNT; i++) {
            if (found == info_table[i].letter || found == words[i].val) {
                info_values[i] = optarg ?: "";
                if (strchr(info_table[i].value ?: "", ' ') != NULL) {
                    info_second_value = optind < argc ? argv[optind++] : "";
                }
            }
        }
    }
    if (optind < argc) {
        info_fail("'%s' is not an option; see -h", argv[optind]);
    }
}

int main(int argc, char **argv)
{
    void (*latest)(void) = NULL;

    signal(SIGCHLD, SIG_DFL); /* if it is ignored, no child can be waited for */
    info_parse(argc, argv);
    for (size_t i = 0; i < INFO_OPTION_COUNT && latest != info_print_help; i++) {
        if (info_values[i] != NULL && info_table[i].print != NULL &&
            info_table[i].print != latest) {
            latest = info_table[i].print;
            latest();
        }
    }
    if (latest == NULL) {
        info_print_help();
        info_fail("no topic is given");
    }
    if (fflush(stdout) != 0) {
        info_fail("cannot write: %s", strerror(errno));
    }
    return EXIT_SUCCESS;
}

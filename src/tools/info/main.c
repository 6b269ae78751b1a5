/* ucx_info: reads the options, then prints each topic that they ask for. */
#include <tools/info/info.h>

#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

#include <ucs/sys/sys.h>

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define INFO_LETTERS 128

static const char info_help[] =
    "Usage: ucx_info TOPIC... [options]\n"
    "\nTopics:\n"
    "  -v              the versions, and the library that was loaded\n"
    "  -b              how it was built\n"
    "  -s              this system\n"
    "  -T              the distances between devices\n"
    "  -d              memory domains, transports and devices\n"
    "  -c              all settings, with their present values\n"
    "  -f              the same, each with its meaning\n"
    "  -p              a UCP context (these four need -u)\n"
    "  -w              a UCP worker\n"
    "  -e              a UCP endpoint\n"
    "  -m SIZE[,host]  how UCP allocates and maps so much memory\n"
    "\nOptions:\n"
    "  -t NAME         with -d: this transport only\n"
    "  -D TYPE         with -d and UCP: only devices of type shm, net or self (all)\n"
    "  -F TEXT         with -c: only settings that have TEXT in their name\n"
    "  -C              with -c: comment out values that are the default\n"
    "  -a              with -c: hidden settings too\n"
    "  -u FEATURES     UCP features, as letters: t tags, m active messages, s streams,\n"
    "                  r remote memory, a atomics, x exported memory, d devices;\n"
    "                  with any of those, w wake-up and e error handling\n"
    "  -n COUNT        the number of endpoints that UCP should expect\n"
    "  -N COUNT        the number of processes on this host that it should expect\n"
    "  -P PLACE        with -e: the peer is self, intra (this host) or inter (another) (self)\n"
    "  -h              this help";

typedef struct {
    const char *name;
    uint64_t value;
} info_choice_t;

/* Indexed by letter: NULL if the option is not given, and "" for a flag. */
static const char *info_options[INFO_LETTERS];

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

static bool info_any_given(const char *letters)
{
    while (*letters != '\0' && info_options[(int)*letters] == NULL) {
        letters++;
    }
    return *letters != '\0';
}

static void info_parse(int argc, char **argv)
{
    static const struct option words[] = {{"help", no_argument, NULL, 'h'}, {0}};
    /* Any of the first letters is pointless without one of the second. */
    static const char *const needs[][2] = {{"t", "d"},    {"D", "dpwem"},  {"FCa", "cf"},
                                           {"pwem", "u"}, {"unN", "pwem"}, {"P", "e"}};
    int letter;

    while ((letter = getopt_long(argc, argv, ":vbsTdcfpwem:t:D:F:Cau:n:N:P:h", words, NULL)) !=
           -1) {
        if (letter == ':') {
            info_fail("option -%c needs a value", optopt);
        } else if (letter == '?' && optopt == 0) {
            info_fail("option %s is not supported; see -h", argv[optind - 1]);
        } else if (letter == '?') {
            info_fail("option -%c is not supported; see -h", optopt);
        }
        info_options[letter] = optarg ?: "";
    }
    if (optind < argc) {
        info_fail("'%s' is not an option; see -h", argv[optind]);
    }

    for (size_t i = 0; i < ucs_array_size(needs); i++) {
        for (const char *given = needs[i][0]; *given != '\0'; given++) {
            if (info_options[(int)*given] != NULL && !info_any_given(needs[i][1])) {
                info_fail("option -%c needs %s-%s; see -h", *given,
                          needs[i][1][1] != '\0' ? "one of " : "", needs[i][1]);
            }
        }
    }
}

/* The first choice is the default. */
static uint64_t info_choose(char letter, const char *text, const info_choice_t *choices)
{
    for (; choices->name != NULL; choices++) {
        if (text == NULL || strcmp(text, choices->name) == 0) {
            return choices->value;
        }
    }
    info_fail("-%c does not take '%s'; see -h", letter, text);
}

static size_t info_count(char letter)
{
    const char *text = info_options[(int)letter] ?: "1";
    size_t count;
    char *end;

    errno = 0;
    count = strtoul(text, &end, 10);
    if (!isdigit(text[0]) || *end != '\0' || errno != 0 || count == 0) {
        info_fail("-%c '%s': expected a number from 1 up", letter, text);
    }
    return count;
}

/* ucp_mem_print_info() has no way to say that it was given nonsense. */
static const char *info_memory(void)
{
    const char *text = info_options['m'];
    char number[UCS_SIZE_TEXT_MAX];
    size_t size;

    if (text == NULL) {
        return NULL;
    }
    snprintf(number, sizeof(number), "%.*s", (int)strcspn(text, ","), text);

    const char *type = text + strlen(number);

    if (ucs_size_from_text(number, &size) != UCS_OK || size >= UCS_SIZE_AUTO ||
        (type[0] != '\0' && strcmp(type, ",host") != 0)) {
        info_fail("-m '%s': expected a size of host memory, such as 1m or 1m,host", text);
    }
    return text;
}

static info_ucp_request_t info_ucp_request(void)
{
    static const info_choice_t features[] = {
        {"t", UCP_FEATURE_TAG},
        {"m", UCP_FEATURE_AM},
        {"s", UCP_FEATURE_STREAM},
        {"r", UCP_FEATURE_RMA},
        {"a", UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64},
        {"x", UCP_FEATURE_EXPORTED_MEMH},
        {"d", UCP_FEATURE_DEVICE},
        {"w", UCP_FEATURE_WAKEUP},
        {"e", 0},
        {0},
    };
    static const info_choice_t peers[] = {
        {"self", INFO_PEER_SELF}, {"intra", INFO_PEER_INTRA}, {"inter", INFO_PEER_INTER}, {0}};
    const char *letters = info_options['u'] ?: "";
    info_ucp_request_t request = {
        .context = info_options['p'] != NULL,
        .worker = info_options['w'] != NULL,
        .endpoint = info_options['e'] != NULL,
        .memory = info_memory(),
        .handle_errors = strchr(letters, 'e') != NULL,
        .endpoint_count = info_count('n'),
        .processes_per_host = info_count('N'),
        .peer = info_choose('P', info_options['P'], peers),
    };

    for (const char *letter = letters; *letter != '\0'; letter++) {
        request.features |= info_choose('u', (char[]){*letter, '\0'}, features);
    }
    if (info_options['u'] != NULL && (request.features & ~UCP_FEATURE_WAKEUP) == 0) {
        info_fail("-u '%s' names no kind of communication; see -h", letters);
    }
    return request;
}

static ucs_config_print_flags_t info_config_flags(void)
{
    return UCS_CONFIG_PRINT_CONFIG |
           (info_any_given("f") ? UCS_CONFIG_PRINT_HEADER | UCS_CONFIG_PRINT_DOC : 0) |
           (info_any_given("a") ? UCS_CONFIG_PRINT_HIDDEN : 0) |
           (info_any_given("C") ? UCS_CONFIG_PRINT_COMMENT_DEFAULT : 0);
}

int main(int argc, char **argv)
{
    static const info_choice_t device_sets[] = {
        {"all", UCS_BIT(UCT_DEVICE_TYPE_LAST) - 1},
        {"shm", UCS_BIT(UCT_DEVICE_TYPE_SHM)},
        {"net", UCS_BIT(UCT_DEVICE_TYPE_NET)},
        {"self", UCS_BIT(UCT_DEVICE_TYPE_SELF)},
        {0},
    };

    info_parse(argc, argv);
    if (argc == 1 || info_any_given("h")) {
        puts(info_help);
        return argc == 1 ? EXIT_FAILURE : EXIT_SUCCESS;
    }

    unsigned device_types = info_choose('D', info_options['D'], device_sets);
    info_ucp_request_t request = info_ucp_request();

    if (info_any_given("v")) {
        info_print_version();
    }
    if (info_any_given("s")) {
        info_print_system();
    }
    if (info_any_given("b")) {
        info_print_build();
    }
    if (info_any_given("d")) {
        info_print_devices(info_options['t'], device_types);
    }
    if (info_any_given("T")) {
        info_print_topology();
    }
    if (info_any_given("cf")) {
        info_print_config(info_config_flags(), info_options['F']);
    }
    if (info_any_given("pwem")) {
        info_print_ucp(&request, device_types);
    }
    if (fflush(stdout) != 0) {
        info_fail("cannot write: %s", strerror(errno));
    }
    return EXIT_SUCCESS;
}

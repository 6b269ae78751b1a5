/* The table of options, and their way from words to perf_params_t. Main thread only. */
#include <tools/perftest/options.h>

#include <tools/perftest/fail.h>

#include <ucs/sys/sys.h>

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Sets of operations. */
enum {
    PERF_ANY = UCS_BIT(PERF_CSWAP + 1) - 1,
    PERF_AMS = UCS_BIT(PERF_AM),
    PERF_TAGS = UCS_BIT(PERF_TAG) | UCS_BIT(PERF_TAG_SYNC),
    PERF_MESSAGES = PERF_TAGS | PERF_AMS | UCS_BIT(PERF_STREAM),
    PERF_TRANSFERS = PERF_MESSAGES | UCS_BIT(PERF_PUT) | UCS_BIT(PERF_GET)
};

/* Far beyond any memory, yet sums of such sizes cannot overflow. */
#define PERF_MAX_SIZE UCS_BIT(48)

typedef struct {
    char letter;
    unsigned ops[PERF_API_COUNT]; /* the tests that it applies to; none if it is about this end */
    const char *value;            /* NULL for a flag */
    const char *help;
} perf_option_t;

static const perf_option_t perf_option_table[] = {
    {'p', {0, 0}, "PORT", "the server's TCP port (13337)"},
    {'6', {0, 0}, NULL, "listen or connect by IPv6"},
    {'l', {0, 0}, NULL, "loopback: one process that talks to itself"},
    {'c', {0, 0}, "CPUS", "run on these CPUs, such as 2 or 0,4-7"},
    {'b', {0, 0}, "FILE", "run each line, a name and options; several files multiply"},
    {'f', {0, 0}, NULL, "print the final row only"},
    {'v', {0, 0}, NULL, "print CSV"},
    {'N', {0, 0}, NULL, "group digits in thousands"},
    {'R', {0, 0}, "RANK", "the percentile to print (50)"},
    {'h', {0, 0}, NULL, "print this help"},

    {'t', {PERF_ANY, PERF_ANY}, "TEST", "one of the tests above"},
    {'s', {PERF_ANY, PERF_ANY}, "SIZE", "bytes in a message, such as 100 or 64k (8)"},
    {'n', {PERF_ANY, PERF_ANY}, "COUNT", "iterations (1000000)"},
    {'w', {PERF_ANY, PERF_ANY}, "COUNT", "iterations to warm up (a tenth of -n, up to 10000)"},
    {'O', {PERF_ANY, PERF_ANY}, "COUNT", "operations under way at once (1 or 32, by test)"},
    {'V', {PERF_ANY, PERF_ANY}, NULL, "check every payload"},
    {'H',
     {PERF_AMS, PERF_AMS},
     "SIZE",
     "active message header: part of -s in UCT (8), extra in UCP (0)"},
    {'D',
     {PERF_ANY, PERF_ANY},
     "LAYOUT",
     "short (the default), bcopy or zcopy in UCT; contig in UCP"},
    {'B', {PERF_ANY, PERF_ANY}, NULL, "register memory with the NONBLOCK flag"},
    {'m', {PERF_ANY, PERF_ANY}, "host", "the type of memory"},
    {'T', {PERF_ANY, PERF_ANY}, "1", "the number of threads"},

    {'x', {PERF_ANY, 0}, "NAME", "the transport; ucx_info -d lists them"},
    {'d', {PERF_ANY, 0}, "NAME", "the device; the server may name its own"},
    {'W', {PERF_AMS, 0}, "COUNT", "active messages that may await the receiver's credit (127)"},

    {'M', {0, PERF_ANY}, "MODE", "the worker's thread mode: single, serialized or multi"},
    {'e', {0, PERF_ANY}, NULL, "create the endpoint with peer error handling"},
    {'I', {0, PERF_ANY}, NULL, "create the context with the wake-up feature"},
    {'E', {0, PERF_ANY}, "MODE", "how to wait for messages: poll or sleep"},
    {'C', {0, PERF_TAGS}, NULL, "receive with a wildcard tag"},
    {'U', {0, PERF_TAGS}, NULL, "probe for each message, so that it arrives unexpected"},
    {'y', {0, PERF_AMS}, NULL, "copy each active message out in its handler"},
    {'z', {0, PERF_TRANSFERS}, NULL, "pass the memory handle with each operation"},
    {0},
};

const char *const perf_layout_names[] = {"short", "bcopy", "zcopy", NULL};

static bool perf_describes_test(int letter)
{
    for (const perf_option_t *option = perf_option_table; option->letter != 0; option++) {
        if (option->letter == letter) {
            return (option->ops[PERF_UCT] | option->ops[PERF_UCP]) != 0;
        }
    }
    return false;
}

void perf_options_parse(perf_options_t *options, int argc, char **argv)
{
    static const struct option words[] = {{"help", no_argument, NULL, 'h'}, {0}};
    char letters[2 * PERF_LETTERS] = ":";
    char *end = letters + 1;
    int letter;

    for (const perf_option_t *option = perf_option_table; option->letter != 0; option++) {
        end += sprintf(end, "%c%s", option->letter, option->value != NULL ? ":" : "");
    }

    optind = 0;
    while ((letter = getopt_long(argc, argv, letters, words, NULL)) != -1) {
        if (letter == ':') {
            perf_fail("option -%c needs a value", optopt);
        } else if (letter == '?' && optopt == 0) {
            perf_fail("option %s is not supported; see -h", argv[optind - 1]);
        } else if (letter == '?') {
            perf_fail("option -%c is not supported; see -h", optopt);
        } else if (letter == 'b' && options->batch_count == PERF_MAX_BATCHES) {
            perf_fail("-b can be given at most %d times", PERF_MAX_BATCHES);
        } else if (letter == 'b') {
            options->batches[options->batch_count++] = optarg;
        }
        options->text[letter] = optarg ?: "";
    }

    if (argc - optind > 1) {
        perf_fail("both '%s' and '%s' are given as the server", argv[optind], argv[optind + 1]);
    }
    options->host = argv[optind];
}

void perf_options_parse_test(perf_options_t *options, int argc, char **argv)
{
    perf_options_t line = {0};

    perf_options_parse(&line, argc, argv);
    if (line.host != NULL) {
        perf_fail("'%s' is not an option", line.host);
    }
    for (int letter = 0; letter < PERF_LETTERS; letter++) {
        if (line.text[letter] != NULL && !perf_describes_test(letter)) {
            perf_fail("option -%c belongs on the command line", letter);
        }
        options->text[letter] = line.text[letter] ?: options->text[letter];
    }
}

/* Each option is its letter, its text and a NUL. */
char *perf_options_pack(const perf_options_t *options, size_t *length)
{
    char *packed;
    FILE *stream = perf_allocated(open_memstream(&packed, length));

    for (int letter = 0; letter < PERF_LETTERS; letter++) {
        if (options->text[letter] != NULL && perf_describes_test(letter)) {
            fprintf(stream, "%c%s%c", letter, options->text[letter], '\0');
        }
    }
    fclose(stream);
    return perf_allocated(packed);
}

void perf_options_unpack(perf_options_t *options, const char *packed, size_t length)
{
    for (const char *word = packed; word < packed + length; word += strlen(word) + 1) {
        if (!perf_describes_test(word[0])) {
            perf_fail("the client's option -%c is unknown to this server", word[0]);
        }
        options->text[(int)word[0]] = word + 1;
    }
}

uint64_t perf_options_number(const perf_options_t *options, char letter, uint64_t min, uint64_t max,
                             uint64_t fallback)
{
    const char *text = options->text[(int)letter];
    uint64_t value;
    char *end;

    if (text == NULL) {
        return fallback;
    }
    errno = 0;
    value = strtoull(text, &end, 10);
    if (!isdigit(text[0]) || *end != '\0' || errno != 0 || value < min || value > max) {
        perf_fail("-%c '%s': expected a number from %lu to %lu", letter, text, min, max);
    }
    return value;
}

static size_t perf_options_size(const perf_options_t *options, char letter, size_t fallback)
{
    const char *text = options->text[(int)letter];
    size_t size = fallback;

    if (text != NULL && (ucs_size_from_text(text, &size) != UCS_OK || size > PERF_MAX_SIZE)) {
        perf_fail("-%c '%s': expected one size, such as 100 or 64k", letter, text);
    }
    return size;
}

/* The index of the option's text in `names`, of which the first is the default. */
static int perf_options_choice(const perf_options_t *options, char letter, const char *const *names)
{
    const char *text = options->text[(int)letter];
    char known[64];
    int length = 0;

    for (int i = 0; names[i] != NULL; i++) {
        if (text == NULL || strcmp(text, names[i]) == 0) {
            return i;
        }
        length += sprintf(known + length, "%s%s", i == 0 ? "" : " or ", names[i]);
    }
    perf_fail("-%c '%s' is not supported: expected %s", letter, text, known);
}

static const perf_test_t *perf_options_test(const perf_options_t *options)
{
    const char *name = options->text['t'];
    const perf_test_t *test = perf_tests;

    if (name == NULL) {
        perf_fail("no test is given: name one with -t; -h lists them");
    }
    while (test->name != NULL && strcmp(test->name, name) != 0) {
        test++;
    }
    if (test->name == NULL) {
        perf_fail("unknown test '%s'; -h lists them", name);
    }

    for (const perf_option_t *option = perf_option_table; option->letter != 0; option++) {
        if (options->text[(int)option->letter] != NULL && perf_describes_test(option->letter) &&
            !(option->ops[test->api] & UCS_BIT(test->op))) {
            perf_fail("option -%c does not apply to %s%s", option->letter, name,
                      strchr("xd", option->letter) ? "; set UCX_TLS and UCX_NET_DEVICES" : "");
        }
    }
    return test;
}

static void perf_options_resolve_uct(const perf_options_t *options, perf_params_t *params)
{
    const perf_test_t *test = params->test;

    params->transport = options->text['x'];
    params->device = options->text['d'];
    params->layout = perf_options_choice(options, 'D', perf_layout_names);
    params->credit_window = perf_options_number(options, 'W', 1, INT32_MAX, 127);
    params->header_size = perf_options_size(options, 'H', sizeof(uint64_t));

    if (params->transport == NULL || params->device == NULL) {
        perf_fail("%s needs a transport (-x) and a device (-d); see ucx_info -d", test->name);
    }
    if (perf_op_is_atomic(test->op) && params->layout != PERF_SHORT) {
        perf_fail("-D %s does not apply to atomics", perf_layout_names[params->layout]);
    }
    if (params->layout != PERF_ZCOPY && params->header_size != sizeof(uint64_t)) {
        perf_fail("-H %zu needs -D zcopy", params->header_size);
    }
    if (test->op == PERF_AM && params->layout != PERF_BCOPY && params->size < params->header_size) {
        perf_fail("-s %zu cannot hold the header of %zu bytes", params->size, params->header_size);
    }
}

static void perf_options_resolve_ucp(const perf_options_t *options, perf_params_t *params)
{
    static const char *const layouts[] = {"contig", "contig,contig", NULL};
    static const char *const thread_modes[] = {"single", "serialized", "multi", NULL};
    static const char *const wait_modes[] = {"poll", "sleep", NULL};

    perf_options_choice(options, 'D', layouts);
    params->header_size = perf_options_size(options, 'H', 0);
    params->thread_mode = perf_options_choice(options, 'M', thread_modes);
    params->sleep = perf_options_choice(options, 'E', wait_modes);
    params->wakeup = params->sleep || options->text['I'] != NULL;
    params->handle_errors = options->text['e'] != NULL;
    params->wildcard = options->text['C'] != NULL;
    params->probe = options->text['U'] != NULL;
    params->copy_am = options->text['y'] != NULL;
    params->pass_memh = options->text['z'] != NULL;

    if (params->sleep && !perf_op_is_message(params->test->op)) {
        perf_fail("-E sleep does not apply to %s, which raises no events", params->test->name);
    }
}

void perf_options_resolve(const perf_options_t *options, perf_params_t *params)
{
    static const char *const memory_types[] = {"host", "host,host", NULL};
    static const char *const thread_counts[] = {"1", NULL};
    const perf_test_t *test = perf_options_test(options);
    uint64_t iterations = perf_options_number(options, 'n', 1, INT64_MAX, 1000000);
    uint64_t warmup_iterations = ucs_min((iterations + 9) / 10, 10000ul);

    perf_options_choice(options, 'm', memory_types);
    perf_options_choice(options, 'T', thread_counts);
    *params = (perf_params_t){
        .test = test,
        .size = perf_options_size(options, 's', 8),
        .iterations = iterations,
        .warmup_iterations = perf_options_number(options, 'w', 0, INT64_MAX, warmup_iterations),
        .window = perf_options_number(options, 'O', 0, 1 << 20, 0) ?: test->window,
        .verify = options->text['V'] != NULL,
        .map_on_demand = options->text['B'] != NULL,
    };

    if (perf_op_is_atomic(test->op) && params->size != 4 && params->size != 8) {
        perf_fail("-s %zu: an atomic word has 4 or 8 bytes", params->size);
    }
    if (params->size == 0 &&
        (test->op == PERF_STREAM || (test->op == PERF_PUT && test->pattern == PERF_PING_PONG))) {
        perf_fail("-s 0: %s needs at least one byte", test->name);
    }
    if (test->api == PERF_UCT) {
        perf_options_resolve_uct(options, params);
    } else {
        perf_options_resolve_ucp(options, params);
    }
}

void perf_options_print_help(void)
{
    /* By whether an option applies to UCT, and to UCP. */
    static const char *const groups[2][2] = {
        {"Options of this end", "UCP tests, which obey UCX_TLS and UCX_NET_DEVICES"},
        {"UCT tests", "Options of the test, which the client chooses"}};
    const char *shown = NULL;

    puts("Usage: ucx_perftest [options]                  wait for one client\n"
         "       ucx_perftest SERVER -t TEST [options]   run a test against it\n"
         "       ucx_perftest -l -t TEST [options]       run a test within one process\n"
         "\nTests:");
    for (const perf_test_t *test = perf_tests; test->name != NULL; test++) {
        printf("  %-13s %s %s\n", test->name, test->api == PERF_UCT ? "UCT" : "UCP", test->title);
    }
    for (const perf_option_t *option = perf_option_table; option->letter != 0; option++) {
        const char *group = groups[option->ops[PERF_UCT] != 0][option->ops[PERF_UCP] != 0];

        if (group != shown) {
            printf("\n%s:\n", group);
            shown = group;
        }
        printf("  -%c %-10s %s\n", option->letter, option->value ?: "", option->help);
    }
}

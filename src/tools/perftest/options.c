/*
 * The table of options, and the code that parses them and sends them to the server. Main thread
 * only.
 */
#include <tools/perftest/options.h>

#include <tools/perftest/fail.h>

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
    PERF_STREAMS = UCS_BIT(PERF_STREAM),
    PERF_MESSAGES = PERF_TAGS | PERF_AMS | PERF_STREAMS,
    PERF_ONE_SIDED = PERF_ANY & ~PERF_MESSAGES,
    PERF_TRANSFERS = UCS_BIT(PERF_ADD) - 1,
    PERF_ON_GPU = PERF_ANY + 1 /* no test of ours */
};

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
    {'j', {0, 0}, NULL, "or --json: print an object for each test, on a line of its own"},
    {'X', {0, 0}, NULL, "add the median, 99th percentile, maximum and lanes to the final row"},
    {'N', {0, 0}, NULL, "group digits in thousands"},
    {'h', {0, 0}, NULL, "print this help"},

    {'t', {PERF_ANY, PERF_ANY}, "TEST", "one of the tests above"},
    {'s',
     {PERF_ANY, PERF_ANY},
     "SIZE",
     "bytes in a message (8): 64k, pieces (16,48 or 1k:16) or a sweep (8..16M)"},
    {'i',
     {PERF_TRANSFERS, PERF_TRANSFERS},
     "SIZE",
     "from the start of a piece to that of the next (0: no gap)"},
    {'n', {PERF_ANY, PERF_ANY}, "COUNT", "iterations (1000000, fewer in a sweep); 0 for no end"},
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
     "UCT: short, shortiov, bcopy or zcopy; UCP: contig, iov or sgl[,RECEIVER's]"},
    {'o',
     {PERF_ONE_SIDED, PERF_ONE_SIDED},
     NULL,
     "the target of one-sided operations makes no progress"},
    {'B', {PERF_ANY, PERF_ANY}, NULL, "register memory with the NONBLOCK flag"},
    {'m',
     {PERF_ANY, PERF_ANY},
     "MEMORY",
     "host, or in UCP cuda or cuda-managed[,RECEIVER's] (host)"},
    {'T',
     {PERF_ANY, PERF_ANY},
     "COUNT",
     "threads in UCP, each with its own worker and endpoint (1)"},
    {'R', {PERF_ANY, PERF_ANY}, "RANK", "the percentile to print (50)"},
    {'q', {PERF_ANY, PERF_ANY}, NULL, "print no errors or notes"},

    {'x', {PERF_ANY, 0}, "NAME", "the transport; ucx_info -d lists them"},
    {'d', {PERF_ANY, 0}, "NAME", "the device; the server may name its own"},
    {'W', {PERF_AMS, 0}, "COUNT", "active messages that may await the receiver's credit (127)"},
    {'A',
     {PERF_ANY, 0},
     "MODE",
     "the async context's mode: thread_spinlock, thread_mutex or signal"},

    {'M', {0, PERF_ANY}, "MODE", "the worker's thread mode: single, serialized or multi"},
    {'e', {0, PERF_ANY}, NULL, "handle the peer's failure; -e failover tries other lanes first"},
    {'I', {0, PERF_ANY}, NULL, "create the context with the wake-up feature"},
    {'E', {0, PERF_MESSAGES}, "MODE", "how to wait for messages: poll or sleep"},
    {'C', {0, PERF_TAGS}, NULL, "receive with a wildcard tag"},
    {'U', {0, PERF_TAGS}, NULL, "probe for each message, so that it arrives unexpected"},
    {'r', {0, PERF_STREAMS}, "MODE", "read a stream with recv, or in place with recv_data"},
    {'y', {0, PERF_AMS}, NULL, "copy each active message out in its handler"},
    {'z', {0, PERF_TRANSFERS}, NULL, "pass the memory handle with each operation"},
    {'F', {0, PERF_ON_GPU}, "COUNT", NULL},
    {'L', {0, PERF_ON_GPU}, "LEVEL", NULL},
    {'Y', {0, PERF_ON_GPU}, "MODE", NULL},
    {0},
};

static bool perf_describes_test(int letter)
{
    for (const perf_option_t *option = perf_option_table; option->letter != 0; option++) {
        if (option->letter == letter) {
            return (option->ops[PERF_UCT] | option->ops[PERF_UCP]) != 0;
        }
    }
    return false;
}

/* In UCX 1.22 -e is a flag, so the word after it is its value only if it names a mode. */
static const char *perf_options_error_mode(char **argv)
{
    const char *word = argv[optind] ?: "";
    bool is_mode =
        strcmp(word, "none") == 0 || strcmp(word, "peer") == 0 || strcmp(word, "failover") == 0;

    optind += is_mode;
    return is_mode ? word : "peer";
}

void perf_options_parse(perf_options_t *options, int argc, char **argv)
{
    static const struct option words[] = {
        {"help", no_argument, NULL, 'h'}, {"json", no_argument, NULL, 'j'}, {0}};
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
        } else if (letter == '?' && strchr("agGkK", optopt) != NULL) {
            perf_fail("option -%c is not supported: it needs GPU kernels, a DPU or MAD", optopt);
        } else if (letter == '?') {
            perf_fail("option -%c is not supported; see -h", optopt);
        } else if (letter == 'b' && options->batch_count == PERF_MAX_BATCHES) {
            perf_fail("-b can be given at most %d times", PERF_MAX_BATCHES);
        } else if (letter == 'b') {
            options->batches[options->batch_count++] = optarg;
        }
        options->text[letter] = letter == 'e' ? perf_options_error_mode(argv) : optarg ?: "";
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

void perf_options_narrow(perf_options_t *options, const perf_test_t *test)
{
    static bool noted[PERF_LETTERS];

    for (const perf_option_t *option = perf_option_table; option->letter != 0; option++) {
        int letter = (unsigned char)option->letter;

        if (options->text[letter] == NULL || !perf_describes_test(letter) ||
            (option->ops[test->api] & UCS_BIT(test->op))) {
            continue;
        }
        if (!noted[letter] && options->text['q'] == NULL) {
            perf_note("option -%c does not apply to %s, and is ignored%s", letter, test->name,
                      strchr("xd", letter) ? "; set UCX_TLS and UCX_NET_DEVICES" : "");
        }
        noted[letter] = true;
        options->text[letter] = NULL;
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
        printf("  %-18s %s %s\n", test->name, test->api == PERF_UCT ? "UCT" : "UCP", test->title);
    }
    for (const perf_option_t *option = perf_option_table; option->help != NULL; option++) {
        const char *group = groups[option->ops[PERF_UCT] != 0][option->ops[PERF_UCP] != 0];

        if (group != shown) {
            printf("\n%s:\n", group);
            shown = group;
        }
        printf("  -%c %-10s %s\n", option->letter, option->value ?: "", option->help);
    }
}

/* From the text of options to a test. Main thread only. */
#include <tools/perftest/params.h>

#include <tools/perftest/fail.h>

#include <ucs/sys/sys.h>

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* Far beyond any memory, yet sums of such sizes cannot overflow. */
#define PERF_MAX_SIZE   UCS_BIT(48)
#define PERF_MAX_PIECES 4096

const char *const perf_layout_names[] = {"short",  "shortiov", "bcopy", "zcopy",
                                         "contig", "iov",      "sgl",   NULL};

void perf_params_refuse(perf_params_t *params, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    if (params->refusal[0] == '\0') {
        vsnprintf(params->refusal, sizeof(params->refusal), format, args);
    }
    va_end(args);
}

size_t perf_params_size(const perf_options_t *options, char letter, const char *text, size_t length)
{
    char *word = perf_allocated(strndup(text, length));
    size_t size;

    if (ucs_size_from_text(word, &size) != UCS_OK || size > PERF_MAX_SIZE) {
        perf_fail("-%c '%s': expected a size, such as 100 or 64k%s", letter,
                  options->text[(int)letter],
                  letter == 's' ? ", pieces (16,48 or 1k:16) or a sweep (8..16M)" : "");
    }
    free(word);
    return size;
}

static size_t perf_params_one_size(const perf_options_t *options, char letter, size_t fallback)
{
    const char *text = options->text[(int)letter];

    return text != NULL ? perf_params_size(options, letter, text, strlen(text)) : fallback;
}

double perf_params_rank(const perf_options_t *options)
{
    const char *text = options->text['R'] ?: "50";
    char *end;
    double rank = strtod(text, &end);

    if (end == text || *end != '\0' || !(rank >= 0 && rank <= 100)) {
        perf_fail("-R '%s': expected a number from 0 to 100", text);
    }
    return rank;
}

/* The index in `names` of the first `length` characters of `text`. */
static int perf_params_find(char letter, const char *text, size_t length, const char *const *names)
{
    char known[128];
    int used = 0;

    for (int i = 0; names[i] != NULL; i++) {
        if (strlen(names[i]) == length && strncasecmp(text, names[i], length) == 0) {
            return i;
        }
        used += sprintf(known + used, "%s%s", i == 0 ? "" : names[i + 1] ? ", " : " or ", names[i]);
    }
    perf_fail("-%c '%.*s' is not supported: expected %s", letter, (int)length, text, known);
}

/* The first name is the default. */
static int perf_params_choice(const perf_options_t *options, char letter, const char *const *names)
{
    const char *text = options->text[(int)letter] ?: names[0];

    return perf_params_find(letter, text, strlen(text), names);
}

static const perf_test_t *perf_params_test(const char *name)
{
    if (name == NULL) {
        perf_fail("no test is given: name one with -t; -h lists them");
    }
    for (const perf_test_t *test = perf_tests; test->name != NULL; test++) {
        if (strcasecmp(test->name, name) == 0) {
            return test;
        }
    }
    perf_fail("unknown test '%s'; -h lists them", name);
}

/* SIZE[:COUNT], any number of times, with commas between. */
static void perf_params_read_pieces(const perf_options_t *options, perf_params_t *params)
{
    const char *next = options->text['s'] ?: "8";

    do {
        size_t length = strcspn(next, ":,");
        size_t size = perf_params_size(options, 's', next, length);
        size_t count = 1;

        next += length;
        if (*next == ':') {
            length = strcspn(++next, ",");
            count = perf_params_size(options, 's', next, length);
            next += length;
        }
        if (count == 0 || params->piece_count + count > PERF_MAX_PIECES) {
            perf_fail("-s '%s': a message has 1 to %d pieces", options->text['s'], PERF_MAX_PIECES);
        }
        if (size == 0 && (params->piece_count + count > 1 || *next == ',')) {
            perf_fail("-s '%s': a piece cannot be empty", options->text['s']);
        }
        if (params->piece_stride != 0 && size > params->piece_stride) {
            perf_params_refuse(params, "-i %zu is less than a piece of %zu bytes",
                               params->piece_stride, size);
        }
        params->size += count * size;
        params->pieces =
            perf_allocated(reallocarray(params->pieces, params->piece_count + count, sizeof(size)));
        while (count-- > 0) {
            params->pieces[params->piece_count++] = size;
        }
    } while (*next++ == ',');
}

/* As in UCX, a layout of the other API is ignored. */
static void perf_params_read_layouts(const perf_options_t *options, perf_params_t *params)
{
    const perf_test_t *test = params->test;
    perf_layout_t plain = test->api == PERF_UCT ? PERF_SHORT : PERF_CONTIG;
    const char *text = options->text['D'] ?: test->layout ?: perf_layout_names[plain];
    const char *end = strchrnul(text, ',');

    params->layout = perf_params_find('D', text, end - text, perf_layout_names);
    params->receive_layout = PERF_CONTIG;
    if (*end == ',') {
        params->receive_layout +=
            perf_params_find('D', end + 1, strlen(end + 1), &perf_layout_names[PERF_CONTIG]);
    }
    if ((params->layout < PERF_CONTIG) != (plain < PERF_CONTIG)) {
        params->layout = plain;
    }
    if ((params->layout != plain && perf_op_is_atomic(test->op)) ||
        (params->layout == PERF_SHORT_IOV && test->op != PERF_AM) ||
        ((params->layout == PERF_SGL || params->receive_layout == PERF_SGL) &&
         !perf_op_is_put(test->op))) {
        perf_params_refuse(params, "-D %s does not apply to %s", text, test->name);
    }
}

/* Returns UCS_MEMORY_TYPE_UNKNOWN for a type that the tool cannot fill and check. */
static ucs_memory_type_t perf_params_memory_type(const char *text, size_t length)
{
    for (ucs_memory_type_t type = 0; type <= UCS_MEMORY_TYPE_CUDA_MANAGED; type++) {
        const char *name = ucs_memory_type_names[type];

        if (strlen(name) == length && strncasecmp(text, name, length) == 0) {
            return type;
        }
    }
    return UCS_MEMORY_TYPE_UNKNOWN;
}

/* SEND[,RECV]. Batch files for UCX name its other types too, so those are only refused. */
static void perf_params_read_memory(const perf_options_t *options, perf_params_t *params)
{
    const char *text = options->text['m'] ?: "host";
    const char *end = strchrnul(text, ',');
    ucs_memory_type_t send = perf_params_memory_type(text, end - text);
    ucs_memory_type_t receive =
        *end == ',' ? perf_params_memory_type(end + 1, strlen(end + 1)) : send;

    if (send == UCS_MEMORY_TYPE_UNKNOWN || receive == UCS_MEMORY_TYPE_UNKNOWN) {
        perf_params_refuse(params, "-m '%s' is not supported: expected host, cuda or cuda-managed",
                           text);
    } else if (params->test->api == PERF_UCP) {
        params->send_memory = send;
        params->receive_memory = receive;
    } else if (send != UCS_MEMORY_TYPE_HOST || receive != UCS_MEMORY_TYPE_HOST) {
        perf_params_refuse(params, "-m %s: a UCT test has only host memory", text);
    }
}

static void perf_params_resolve_uct(const perf_options_t *options, perf_params_t *params)
{
    static const char *const async_names[] = {"thread_spinlock", "thread", "thread_mutex", "signal",
                                              NULL};
    static const ucs_async_mode_t async_modes[] = {
        UCS_ASYNC_MODE_THREAD_SPINLOCK, UCS_ASYNC_MODE_THREAD, UCS_ASYNC_MODE_THREAD_MUTEX,
        UCS_ASYNC_MODE_SIGNAL};
    bool is_am = params->test->op == PERF_AM;
    size_t header_size = perf_params_one_size(options, 'H', sizeof(uint64_t));

    params->transport = options->text['x'];
    params->device = options->text['d'];
    params->credit_window = perf_options_number(options, 'W', 1, INT32_MAX, 127);
    params->async_mode = async_modes[perf_params_choice(options, 'A', async_names)];
    params->header_size = is_am ? header_size : 0;

    if (params->transport == NULL || params->device == NULL) {
        perf_fail("%s needs a transport (-x) and a device (-d); see ucx_info -d",
                  params->test->name);
    }
    if (is_am && params->layout == PERF_SHORT && header_size != sizeof(uint64_t)) {
        perf_params_refuse(params, "-H %zu: a short message has a header of 8 bytes", header_size);
    }
    if (is_am && ((params->layout == PERF_SHORT && params->size < header_size) ||
                  (params->layout == PERF_ZCOPY && params->pieces[0] < header_size))) {
        perf_params_refuse(params, "-s %zu cannot hold the header of %zu bytes", params->pieces[0],
                           header_size);
    }
}

static void perf_params_resolve_ucp(const perf_options_t *options, perf_params_t *params)
{
    static const char *const thread_modes[] = {"single", "serialized", "multi", NULL};
    static const char *const error_modes[] = {"none", "peer", "failover", NULL};
    static const char *const wait_modes[] = {"poll", "sleep", NULL};
    static const char *const read_modes[] = {"recv", "recv_data", NULL};

    params->header_size = perf_params_one_size(options, 'H', 0);
    params->thread_mode = perf_params_choice(options, 'M', thread_modes);
    params->error_mode = perf_params_choice(options, 'e', error_modes);
    params->sleep = perf_params_choice(options, 'E', wait_modes);
    params->read_in_place = perf_params_choice(options, 'r', read_modes);
    params->wakeup = params->sleep || options->text['I'] != NULL;
    params->wildcard = options->text['C'] != NULL;
    params->probe = options->text['U'] != NULL;
    params->copy_am = options->text['y'] != NULL;
    params->pass_memh = options->text['z'] != NULL;
}

void perf_params_resolve(const perf_options_t *given, perf_params_t *params)
{
    const perf_test_t *test = perf_params_test(given->text['t']);
    uint64_t iterations = perf_options_number(given, 'n', 0, INT64_MAX, 1000000) ?: INT64_MAX;
    uint64_t warmup_iterations = ucs_min((iterations + 9) / 10, 10000ul);
    perf_options_t options = *given;

    perf_options_narrow(&options, test);
    *params = (perf_params_t){
        .test = test,
        .piece_stride = perf_params_one_size(&options, 'i', 0),
        .iterations = iterations,
        .warmup_iterations = perf_options_number(&options, 'w', 0, INT64_MAX, warmup_iterations),
        .window = perf_options_number(&options, 'O', 0, 1 << 20, 0) ?: test->window,
        .threads = perf_options_number(&options, 'T', 1, PERF_MAX_THREADS, 1),
        .rank = perf_params_rank(&options),
        .verify = options.text['V'] != NULL,
        .map_on_demand = options.text['B'] != NULL,
        .passive = options.text['o'] != NULL,
        .quiet = options.text['q'] != NULL,
        .binds_threads = options.text['c'] != NULL,
    };
    perf_params_read_pieces(&options, params);
    perf_params_read_layouts(&options, params);
    perf_params_read_memory(&options, params);

    if (params->threads > 1 && test->api == PERF_UCT) {
        perf_params_refuse(params, "-T %u: a UCT test has one thread", params->threads);
    }
    if (perf_op_is_atomic(test->op) && params->size != 4 && params->size != 8) {
        perf_params_refuse(params, "-s %zu: an atomic word has 4 or 8 bytes", params->size);
    }
    if (params->size == 0 &&
        (test->op == PERF_STREAM || (test->op == PERF_PUT && test->pattern == PERF_PING_PONG))) {
        perf_params_refuse(params, "-s 0: %s needs at least one byte", test->name);
    }
    if (test->api == PERF_UCT) {
        perf_params_resolve_uct(&options, params);
    } else {
        perf_params_resolve_ucp(&options, params);
    }
}

/* Turns batch files and sweeps into a list of tests. Main thread only, before the link is open. */
#include <tools/perftest/batch.h>

#include <tools/perftest/fail.h>

#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PERF_MAX_WORDS      128
#define PERF_MAX_FILE_BYTES (1 << 20)

/* Without -n, each size of a sweep moves about this much, so that the large ones end soon too. */
#define PERF_SWEEP_BYTES          (1ul << 30)
#define PERF_SWEEP_MIN_ITERATIONS 10ul
#define PERF_SWEEP_MAX_ITERATIONS 100000ul

/* A line of a file. Options point to its words. */
typedef struct perf_line {
    struct perf_line *next;
    char *words[PERF_MAX_WORDS + 1];
    int word_count;
    char origin[200]; /* FILE:LINE */
} perf_line_t;

static struct {
    char *texts[PERF_MAX_BATCHES];
    perf_line_t *files[PERF_MAX_BATCHES];
    perf_job_t *jobs;
    perf_job_t **end;
    char name_separator;
} perf_batch;

/* The whole file in UTF-8, for the caller to free. Windows may have saved it as UTF-16. */
static char *perf_batch_load(const char *path)
{
    char *text = perf_allocated(calloc(1, PERF_MAX_FILE_BYTES + 1));
    FILE *file = fopen(path, "re");
    size_t length = file != NULL ? fread(text, 1, PERF_MAX_FILE_BYTES, file) : 0;

    if (file == NULL || ferror(file) || !feof(file)) {
        perf_fail("cannot read %s: %s", path, strerror(file && !ferror(file) ? EFBIG : errno));
    }
    fclose(file);

    if (memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0) {
        iconv_t decoder = iconv_open("UTF-8", "UTF-16");
        size_t room = 2 * length;
        char *wide = text, *in = wide, *out = text = perf_allocated(calloc(1, room + 1));
        bool is_decoded = (intptr_t)decoder != -1 && iconv(decoder, &in, &length, &out, &room) == 0;

        length = is_decoded ? (size_t)(out - text) : SIZE_MAX;
        if (is_decoded) {
            iconv_close(decoder);
        }
        free(wide);
    }
    if (strlen(text) != length) {
        perf_fail("%s is not text; save it as UTF-8", path);
    }

    /* A byte-order mark and a no-break space count as spaces. */
    for (char *c = text; *c != '\0'; c++) {
        memset(c, ' ',
               strncmp(c, "\xef\xbb\xbf", 3) == 0 ? 3
               : strncmp(c, "\xc2\xa0", 2) == 0   ? 2
                                                  : 0);
    }
    return text;
}

/* Quotes keep a word together. */
static void perf_batch_split(perf_line_t *line, char *rest)
{
    while (rest != NULL && *(rest += strspn(rest, " \t")) != '\0' && *rest != '#') {
        char quote[] = {*rest, '\0'};
        bool is_quoted = (*rest == '"' || *rest == '\'') && strchr(rest + 1, *rest) != NULL;

        if (line->word_count == PERF_MAX_WORDS) {
            perf_fail("%s: more than %d words", line->origin, PERF_MAX_WORDS);
        }
        rest += is_quoted;
        line->words[line->word_count++] = strsep(&rest, is_quoted ? quote : " \t");
    }
    /* Without this check, the line's first option would be taken for its name, and be lost. */
    if (line->word_count > 0 && line->words[0][0] == '-') {
        perf_fail("%s: a line begins with a name, not with '%s'", line->origin, line->words[0]);
    }
}

static void perf_batch_read(const char *path, char *rest, perf_line_t **lines)
{
    perf_line_t **end = lines;

    for (unsigned number = 1; *rest != '\0'; number++) {
        char *text = rest;
        char *last = text + strcspn(text, "\r\n");
        perf_line_t line = {0};

        rest = last + (*last != '\0') + (strncmp(last, "\r\n", 2) == 0);
        *last = '\0';
        snprintf(line.origin, sizeof(line.origin), "%s:%u", path, number);
        perf_batch_split(&line, text);
        if (line.word_count > 0) {
            *end = memcpy(perf_allocated(malloc(sizeof(line))), &line, sizeof(line));
            end = &(*end)->next;
        }
    }
    if (*lines == NULL) {
        perf_fail("%s has no tests", path);
    }
}

static perf_job_t *perf_batch_add(const perf_options_t *options, const char *name)
{
    perf_job_t *job = perf_allocated(calloc(1, sizeof(*job)));

    *perf_batch.end = job;
    perf_batch.end = &job->next;
    job->name = perf_allocated(strdup(name));
    job->options = *options;
    return job;
}

/* FIRST..LAST: the size doubles, and both ends are included. */
static void perf_batch_sweep(const perf_options_t *options, const char *name, const char *dots)
{
    const char *text = options->text['s'];
    size_t size = perf_params_size(options, 's', text, dots - text);
    size_t last = perf_params_size(options, 's', dots + 2, strlen(dots + 2));

    if (size > last) {
        perf_fail("-s '%s': a sweep goes from the smaller size to the larger", text);
    }
    for (;; size = ucs_min(2 * size ?: 1, last)) {
        perf_job_t *job = perf_batch_add(options, name);
        size_t count = ucs_max(PERF_SWEEP_BYTES / (size ?: 1), PERF_SWEEP_MIN_ITERATIONS);

        sprintf(job->size_text, "%zu", size);
        sprintf(job->count_text, "%zu", ucs_min(count, PERF_SWEEP_MAX_ITERATIONS));
        job->is_swept = true;
        job->options.text['s'] = job->size_text;
        job->options.text['n'] = options->text['n'] ?: job->count_text;
        perf_params_resolve(&job->options, &job->params);
        if (size == last) {
            return;
        }
    }
}

/* Adds a test for each combination of `options` with the lines of the files from `depth` on. */
static void perf_batch_multiply(const perf_options_t *options, const char *name, unsigned depth)
{
    if (depth == options->batch_count) {
        const char *dots = strstr(options->text['s'] ?: "", "..");

        if (dots != NULL) {
            perf_batch_sweep(options, name, dots);
        } else {
            perf_params_resolve(options, &perf_batch_add(options, name)->params);
        }
        return;
    }

    for (perf_line_t *line = perf_batch.files[depth]; line != NULL; line = line->next) {
        perf_options_t merged = *options;
        char longer[256];

        snprintf(longer, sizeof(longer), "%s%.*s%s", name, depth > 0, &perf_batch.name_separator,
                 line->words[0]);
        perf_fail_set_origin(line->origin);
        perf_options_parse_test(&merged, line->word_count, line->words);
        perf_batch_multiply(&merged, longer, depth + 1);
    }
}

perf_job_t *perf_batch_expand(const perf_options_t *options, char name_separator)
{
    for (unsigned i = 0; i < options->batch_count; i++) {
        perf_batch.texts[i] = perf_batch_load(options->batches[i]);
        perf_batch_read(options->batches[i], perf_batch.texts[i], &perf_batch.files[i]);
    }
    perf_batch.end = &perf_batch.jobs;
    perf_batch.name_separator = name_separator;
    perf_batch_multiply(options, "", 0);
    perf_fail_set_origin(NULL);
    return perf_batch.jobs;
}

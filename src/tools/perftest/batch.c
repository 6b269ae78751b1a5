/* Reads batch files into a list of tests. Main thread only, before the link is open. */
#include <tools/perftest/batch.h>

#include <tools/perftest/fail.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PERF_MAX_WORDS 128

/* A line of a file. Options point into its text. */
typedef struct perf_line {
    struct perf_line *next;
    char *words[PERF_MAX_WORDS + 1];
    int word_count;
    char origin[200]; /* FILE:LINE */
    char *text;
} perf_line_t;

static struct {
    perf_line_t *files[PERF_MAX_BATCHES];
    perf_job_t *jobs;
    perf_job_t **end;
    char name_separator;
} perf_batch;

static void perf_batch_split(perf_line_t *line)
{
    char *rest = line->text;
    char *word;

    while ((word = strtok_r(rest, " \t\r\n", &rest)) != NULL && word[0] != '#') {
        if (line->word_count == PERF_MAX_WORDS) {
            perf_fail("%s: more than %d words", line->origin, PERF_MAX_WORDS);
        }
        line->words[line->word_count++] = word;
    }
}

static void perf_batch_read(const char *path, perf_line_t **lines)
{
    FILE *file = fopen(path, "re");
    perf_line_t **end = lines;
    size_t capacity = 0;
    char *text = NULL;

    for (unsigned number = 1; file != NULL && getline(&text, &capacity, file) >= 0; number++) {
        perf_line_t line = {.text = text};

        snprintf(line.origin, sizeof(line.origin), "%s:%u", path, number);
        perf_batch_split(&line);
        if (line.word_count > 0) {
            *end = memcpy(perf_allocated(malloc(sizeof(line))), &line, sizeof(line));
            end = &(*end)->next;
            text = NULL;
        }
    }
    if (file == NULL || ferror(file)) {
        perf_fail("cannot read %s: %s", path, strerror(errno));
    }
    if (*lines == NULL) {
        perf_fail("%s has no tests", path);
    }
    free(text);
    fclose(file);
}

/* Adds the tests that come of `options` and the files from `depth` on. */
static void perf_batch_multiply(const perf_options_t *options, const char *name, unsigned depth)
{
    if (depth == options->batch_count) {
        perf_job_t *job = perf_allocated(calloc(1, sizeof(*job)));

        *perf_batch.end = job;
        perf_batch.end = &job->next;
        job->name = perf_allocated(strdup(name));
        job->options = *options;
        perf_options_resolve(options, &job->params);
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

const perf_job_t *perf_batch_expand(const perf_options_t *options, char name_separator)
{
    for (unsigned i = 0; i < options->batch_count; i++) {
        perf_batch_read(options->batches[i], &perf_batch.files[i]);
    }
    perf_batch.end = &perf_batch.jobs;
    perf_batch.name_separator = name_separator;
    perf_batch_multiply(options, "", 0);
    perf_fail_set_origin(NULL);
    return perf_batch.jobs;
}

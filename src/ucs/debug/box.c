#include <ucs/debug/box.h>

#include <ucs/sys/compiler.h>

#include <string.h>
#include <sys/time.h>
#include <unistd.h>

static void ucs_box_print_rule(const char *prefix, const int *widths, FILE *stream)
{
    fprintf(stream, "%s+", prefix);
    for (int column = 0; column < UCS_BOX_COLUMNS; column++) {
        for (int i = 0; i < widths[column] + 2; i++) {
            fputc('-', stream);
        }
        fputc('+', stream);
    }
    fputc('\n', stream);
}

void ucs_box_print(ucs_box_text_t titles[UCS_BOX_TITLES], ucs_box_row_t *rows, unsigned count,
                   FILE *stream)
{
    char prefix[128] = "# ";
    int widths[UCS_BOX_COLUMNS] = {0};

    if (stream == NULL) {
        char host[64] = "";
        struct timeval now;
        gettimeofday(&now, NULL);
        gethostname(host, sizeof(host) - 1);
        snprintf(prefix, sizeof(prefix), "[%ld.%06ld] [%s:%d:0]   ", now.tv_sec, now.tv_usec, host,
                 getpid());
        stream = stdout;
    }

    for (unsigned i = 0; i < count; i++) {
        for (int column = 0; column < UCS_BOX_COLUMNS; column++) {
            widths[column] = ucs_max(widths[column], (int)strlen(rows[i][column]));
        }
    }

    /* The middle column grows until the titles fit. */
    int sides = widths[0] + widths[2] + 2 * (int)strlen(" | ");
    for (int i = 0; i < UCS_BOX_TITLES; i++) {
        widths[1] = ucs_max(widths[1], (int)strlen(titles[i]) - sides);
    }

    ucs_box_print_rule(prefix, widths, stream);
    for (int i = 0; i < UCS_BOX_TITLES; i++) {
        fprintf(stream, "%s| %-*s |\n", prefix, sides + widths[1], titles[i]);
    }
    for (unsigned i = 0; i < count; i++) {
        if (i <= 1) {
            ucs_box_print_rule(prefix, widths, stream);
        }
        fprintf(stream, "%s| %*s | %-*s | %-*s |\n", prefix, widths[0], rows[i][0], widths[1],
                rows[i][1], widths[2], rows[i][2]);
    }
    ucs_box_print_rule(prefix, widths, stream);
    fflush(stream);
}

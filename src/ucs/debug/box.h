/* Prints a table of text in a box, as UCX does for UCX_PROTO_INFO. */
#pragma once

#include <stdio.h>

#define UCS_BOX_TITLES   2
#define UCS_BOX_COLUMNS  3
#define UCS_BOX_TEXT_MAX 256

typedef char ucs_box_text_t[UCS_BOX_TEXT_MAX];
typedef ucs_box_text_t ucs_box_row_t[UCS_BOX_COLUMNS];

/*
 * The titles span all columns, and the first row is the heading. Each line starts with "# ". If the
 * stream is NULL, the lines go to stdout instead, and start with the time, host and process.
 */
void ucs_box_print(ucs_box_text_t titles[UCS_BOX_TITLES], ucs_box_row_t *rows, unsigned count,
                   FILE *stream);

/*
 * Converts one configuration value to and from text, for settings.c and the parser of compat/.
 * Nothing here logs, keeps state or depends on the locale.
 */
#pragma once

#include <ucs/config/settings.h>

BEGIN_C_DECLS

/* Room for a value of any type. */
typedef union {
    int integer;
    unsigned count;
    size_t size;
    ucs_scoped_size_t scoped;
    double real;
    char *string;
    ucs_config_names_array_t names;
    ucs_config_allow_list_t allowed;
    ucs_port_range_t ports;
    ucs_curve_t curve;
} ucs_value_t;

/* Writes `value` only on success, and does not release what it held. */
ucs_status_t ucs_value_parse(ucs_setting_type_t type, const char *const *choices, const char *text,
                             void *value);

/* Prints the value in a form that ucs_value_parse() accepts. */
void ucs_value_print(ucs_setting_type_t type, const char *const *choices, const void *value,
                     FILE *stream);

/* Prints the value into a buffer, truncated if need be. */
ucs_status_t ucs_value_format(ucs_setting_type_t type, const char *const *choices,
                              const void *value, char *text, size_t max);

/* Says what the type allows. Returns a constant, or `buffer`. */
const char *ucs_value_syntax(ucs_setting_type_t type, const char *const *choices, char *buffer,
                             size_t max);

size_t ucs_value_size(ucs_setting_type_t type);

/* Writes `copy` only on success. */
ucs_status_t ucs_value_clone(ucs_setting_type_t type, const void *value, void *copy);

/* Frees what the value owns, and zeroes it. */
void ucs_value_release(ucs_setting_type_t type, void *value);

/* A whole number up to `max`, decimal or 0x; "inf" is `max`. Writes `number` only on success. */
bool ucs_text_to_unsigned(const char *text, unsigned long max, unsigned long *number);

/* Whether the text is `word`, apart from case and the white space around it. */
bool ucs_text_is(const char *text, const char *word);

/* Cuts white space off both ends, in place. */
char *ucs_text_trim(char *text);

/* snprintf onto the end of a string. */
void ucs_text_append(char *text, size_t max, const char *format, ...) UCS_F_PRINTF(3, 4);

END_C_DECLS

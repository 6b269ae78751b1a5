/* The syntax of each type of setting. A parser fills a scratch value, so it may fail half way. */
#include <ucs/config/value.h>

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define UCS_SPACES " \t\r\n"
#define UCS_MIB    1048576.0

static const struct {
    size_t size;
    const char *syntax;
} ucs_value_types[] = {
    [UCS_SETTING_BOOL] = {sizeof(int), "<y|n>"},
    [UCS_SETTING_TERNARY] = {sizeof(int), "<yes|no|try|auto>"},
    [UCS_SETTING_INT] = {sizeof(int), "integer"},
    [UCS_SETTING_UINT] = {sizeof(unsigned), "unsigned integer or \"inf\""},
    [UCS_SETTING_UINT_AUTO] = {sizeof(unsigned), "unsigned integer, \"inf\" or \"auto\""},
    [UCS_SETTING_SIZE] = {sizeof(size_t), "<number>[b|k|m|g|t], \"inf\" or \"auto\""},
    [UCS_SETTING_SCOPED_SIZE] =
        {sizeof(ucs_scoped_size_t),
         "<number>[b|k|m|g|t], \"inf\", \"auto\" or intra:<size>,inter:<size>"},
    [UCS_SETTING_TIME] = {sizeof(double), "<number>[m|s|ms|us|ns], \"inf\" or \"auto\""},
    [UCS_SETTING_BANDWIDTH] = {sizeof(double), "<number>[K|M|G|T]<Bps|bps>, \"inf\" or \"auto\""},
    [UCS_SETTING_DOUBLE] = {sizeof(double), "floating point number"},
    [UCS_SETTING_ENUM] = {sizeof(int), NULL},
    [UCS_SETTING_STRING] = {sizeof(char *), "string"},
    [UCS_SETTING_NAMES] = {sizeof(ucs_config_names_array_t), "comma-separated list of names"},
    [UCS_SETTING_ALLOW_LIST] =
        {sizeof(ucs_config_allow_list_t),
         "\"all\", or a comma-separated list of names that a leading ^ negates"},
    [UCS_SETTING_PORT_RANGE] = {sizeof(ucs_port_range_t), "<port> or <first>-<last>, up to 65535"},
    [UCS_SETTING_CURVE] = {sizeof(ucs_curve_t),
                           "\"auto\", or up to 24 of <size>:<time> with commas, both rising"},
};

/* Each is 1024 times the one before. */
static const char ucs_size_prefixes[] = "KMGTPE";

static const char *ucs_text_skip(const char *text)
{
    return text + strspn(text, UCS_SPACES);
}

static bool ucs_text_is_blank(const char *text)
{
    return *ucs_text_skip(text) == '\0';
}

/* glibc returns a static object for the C locale, so it is neither allocated nor freed. */
static locale_t ucs_c_locale(void)
{
    return newlocale(LC_ALL_MASK, "C", NULL);
}

/* If the text begins with `word`, moves past it. */
static bool ucs_text_take(const char **text, const char *word)
{
    const char *start = ucs_text_skip(*text);

    if (strncasecmp_l(start, word, strlen(word), ucs_c_locale()) != 0) {
        return false;
    }
    *text = start + strlen(word);
    return true;
}

bool ucs_text_is(const char *text, const char *word)
{
    return ucs_text_take(&text, word) && ucs_text_is_blank(text);
}

char *ucs_text_trim(char *text)
{
    size_t length = strlen(text);

    while (length > 0 && strchr(UCS_SPACES, text[length - 1]) != NULL) {
        text[--length] = '\0';
    }
    return text + strspn(text, UCS_SPACES);
}

void ucs_text_append(char *text, size_t max, const char *format, ...)
{
    size_t length = strnlen(text, max);
    va_list args;

    va_start(args, format);
    vsnprintf(text + length, max - length, format, args);
    va_end(args);
}

/* Moves past a number that is neither negative nor NaN. It may be "inf". */
static bool ucs_text_take_real(const char **text, long double *number)
{
    const char *start = *text;
    char *end;

    errno = 0;
    *number = strtold_l(start, &end, ucs_c_locale());
    *text = end;
    return end != start && errno == 0 && !isnan(*number) && !signbit(*number);
}

static bool ucs_text_take_unsigned(const char **text, unsigned long max, unsigned long *number)
{
    const char *start = ucs_text_skip(*text);
    char *end;

    errno = 0;
    *number = strtoul(start, &end, strncasecmp(start, "0x", 2) == 0 ? 16 : 10);
    *text = end;
    return *start >= '0' && *start <= '9' && errno == 0 && *number <= max;
}

/* Moves past K, Ki, M and so on, if there is one, and returns its factor. */
static double ucs_text_take_scale(const char **text)
{
    for (int i = 0; ucs_size_prefixes[i] != '\0'; i++) {
        if (ucs_text_take(text, (char[]){ucs_size_prefixes[i], '\0'})) {
            ucs_text_take(text, "i");
            return UCS_BIT(10 * (i + 1));
        }
    }
    return 1;
}

static bool ucs_text_take_size(const char **text, size_t *size)
{
    long double number;

    if (ucs_text_take(text, "auto")) {
        *size = UCS_SIZE_AUTO;
        return true;
    }
    if (ucs_text_take(text, "inf")) {
        *size = UCS_SIZE_INF;
        return true;
    }
    if (!ucs_text_take_real(text, &number)) {
        return false;
    }

    number *= ucs_text_take_scale(text);
    ucs_text_take(text, "b");
    if (number >= 0x1p64L) {
        return false;
    }
    *size = (size_t)number;
    return true;
}

bool ucs_text_to_unsigned(const char *text, unsigned long max, unsigned long *number)
{
    unsigned long parsed = max;

    if (!ucs_text_is(text, "inf") &&
        !(ucs_text_take_unsigned(&text, max, &parsed) && ucs_text_is_blank(text))) {
        return false;
    }
    *number = parsed;
    return true;
}

ucs_status_t ucs_size_from_text(const char *text, size_t *size)
{
    return ucs_value_parse(UCS_SETTING_SIZE, NULL, text, size);
}

char *ucs_size_to_text(size_t size, char *buffer, size_t max)
{
    char unit[2] = "";

    if (size >= UCS_SIZE_AUTO) {
        snprintf(buffer, max, "%s", size == UCS_SIZE_INF ? "inf" : "auto");
        return buffer;
    }
    for (const char *next = ucs_size_prefixes; *next != '\0' && size != 0 && size % 1024 == 0;
         next++) {
        size /= 1024;
        unit[0] = *next;
    }
    snprintf(buffer, max, "%zu%s", size, unit);
    return buffer;
}

static bool ucs_parse_choice(const char *text, const char *const *choices, int *index)
{
    for (*index = 0; choices[*index] != NULL; ++*index) {
        if (ucs_text_is(text, choices[*index])) {
            return true;
        }
    }
    return false;
}

static bool ucs_parse_bool(const char *text, int *value)
{
    static const char *const pairs[] = {"n", "y", "no",    "yes",  "off", "on",
                                        "0", "1", "false", "true", NULL};
    bool found = ucs_parse_choice(text, pairs, value);

    *value %= 2;
    return found;
}

static const char *const ucs_ternary_names[] = {"no", "yes", "try", "auto", NULL};

static bool ucs_parse_int(const char *text, int *value)
{
    bool negative = ucs_text_take(&text, "-");
    unsigned long magnitude;

    if (!ucs_text_to_unsigned(text, (unsigned long)INT_MAX + negative, &magnitude)) {
        return false;
    }
    *value = (int)(negative ? -magnitude : magnitude);
    return true;
}

static bool ucs_parse_uint(const char *text, bool may_be_auto, unsigned *value)
{
    unsigned long number = UCS_UINT_AUTO;
    bool valid =
        (may_be_auto && ucs_text_is(text, "auto")) || ucs_text_to_unsigned(text, UINT_MAX, &number);

    *value = number;
    return valid;
}

/*
 * A size without "intra:" or "inter:" applies to the scopes that are not named. Their default is
 * "auto".
 */
static bool ucs_parse_scoped_size(const char *text, ucs_scoped_size_t *value)
{
    size_t rest = UCS_SIZE_AUTO;
    size_t *intra = &rest, *inter = &rest;

    do {
        size_t *target = &rest;

        if (ucs_text_take(&text, "intra")) {
            target = intra = &value->intra;
        } else if (ucs_text_take(&text, "inter")) {
            target = inter = &value->inter;
        }
        if ((target != &rest && !ucs_text_take(&text, ":")) || !ucs_text_take_size(&text, target)) {
            return false;
        }
    } while (ucs_text_take(&text, ","));

    *value = (ucs_scoped_size_t){*intra, *inter};
    return ucs_text_is_blank(text);
}

static bool ucs_parse_time(const char *text, double *seconds)
{
    static const char *const units[] = {"",     "s",  "sec",  "m",  "min",  "ms",
                                        "msec", "us", "usec", "ns", "nsec", NULL};
    static const long double factors[] = {1,     1,     1,     60,    60,   1e-3L,
                                          1e-3L, 1e-6L, 1e-6L, 1e-9L, 1e-9L};
    long double number;
    int unit;

    if (!ucs_text_take_real(&text, &number) || !ucs_parse_choice(text, units, &unit)) {
        return false;
    }
    *seconds = number * factors[unit];
    return true;
}

/* The one place where case matters: B is a byte and b is a bit. */
static bool ucs_parse_bandwidth(const char *text, double *bytes_per_sec)
{
    static const char *const units[] = {"b", "bs", "bps", "b/s", NULL};
    long double number;
    int unit;

    if (ucs_text_is(text, "auto") || ucs_text_is(text, "inf")) {
        *bytes_per_sec = ucs_text_is(text, "auto") ? UCS_BANDWIDTH_AUTO : INFINITY;
        return true;
    }
    if (!ucs_text_take_real(&text, &number)) {
        return false;
    }
    number *= ucs_text_take_scale(&text);
    *bytes_per_sec = *ucs_text_skip(text) == 'b' ? number / 8 : number;
    return ucs_parse_choice(text, units, &unit);
}

static bool ucs_parse_double(const char *text, double *value)
{
    bool negative = ucs_text_take(&text, "-");
    long double number;
    bool valid = ucs_text_take_real(&text, &number) && ucs_text_is_blank(text);

    *value = negative ? -number : number;
    return valid;
}

static bool ucs_parse_ports(const char *text, ucs_port_range_t *ports)
{
    unsigned long first, last;

    if (!ucs_text_take_unsigned(&text, UINT16_MAX, &first)) {
        return false;
    }
    last = first;
    if (ucs_text_take(&text, "-") && !ucs_text_take_unsigned(&text, UINT16_MAX, &last)) {
        return false;
    }
    *ports = (ucs_port_range_t){first, last};
    return first <= last && ucs_text_is_blank(text);
}

/*
 * Times are rounded to nanoseconds. Together with the limits below, that keeps the curve's slopes
 * finite and above 0.
 */
static bool ucs_text_take_point(const char **text, ucs_curve_point_t *point)
{
    char time[64];

    if (!ucs_text_take_size(text, &point->size) || !ucs_text_take(text, ":")) {
        return false;
    }
    size_t length = strcspn(*text, ",");
    if (length >= sizeof(time)) {
        return false;
    }
    *(char *)mempcpy(time, *text, length) = '\0';
    *text += length;
    if (!ucs_parse_time(time, &point->time) || point->time > 100 || point->size > UCS_BIT(50)) {
        return false;
    }
    point->time = (double)(uint64_t)(point->time * 1e9 + 0.5) / 1e9;
    return true;
}

static bool ucs_parse_curve(const char *text, ucs_curve_t *curve)
{
    ucs_curve_point_t last = {0, 0}, point;

    curve->count = 0;
    if (ucs_text_is(text, "auto")) {
        return true;
    }
    do {
        if (curve->count == UCS_CURVE_MAX_POINTS || !ucs_text_take_point(&text, &point) ||
            point.size <= last.size || point.time <= last.time) {
            return false;
        }
        curve->points[curve->count++] = last = point;
    } while (ucs_text_take(&text, ","));
    return true;
}

static ucs_status_t ucs_names_append(ucs_config_names_array_t *list, const char *name)
{
    char **names = realloc(list->names, (list->count + 1) * sizeof(*names));

    if (names == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    list->names = names;
    names[list->count] = strdup(name);
    if (names[list->count] == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    list->count++;
    return UCS_OK;
}

/* Empty names, as after a last comma, are dropped, and so is any of `marks` in front of a name. */
static ucs_status_t ucs_parse_names(const char *text, const char *marks,
                                    ucs_config_names_array_t *list)
{
    char *copy = strdup(text), *rest = copy;
    ucs_status_t status = copy != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;

    while (status == UCS_OK && rest != NULL) {
        const char *name = ucs_text_trim(strsep(&rest, ","));

        name = ucs_text_skip(name + strspn(name, marks));
        if (*name != '\0') {
            status = ucs_names_append(list, name);
        }
    }
    free(copy);
    return status;
}

/* "^a,^b" can only mean "^a,b", but "a,^b" has no meaning. */
static ucs_status_t ucs_parse_allow_list(const char *text, ucs_config_allow_list_t *list)
{
    if (ucs_text_is(text, "all")) {
        list->mode = UCS_CONFIG_ALLOW_LIST_ALLOW_ALL;
        return UCS_OK;
    }

    bool is_negated = *ucs_text_skip(text) == '^';
    ucs_status_t status = ucs_parse_names(text, "^", &list->array);

    list->mode = is_negated ? UCS_CONFIG_ALLOW_LIST_NEGATE : UCS_CONFIG_ALLOW_LIST_ALLOW;
    if (status == UCS_OK &&
        ((!is_negated && strchr(text, '^') != NULL) || ucs_names_find(&list->array, "all") >= 0)) {
        return UCS_ERR_INVALID_PARAM;
    }
    return status;
}

/* For the types that own no memory. */
static bool ucs_parse_scalar(ucs_setting_type_t type, const char *const *choices, const char *text,
                             ucs_value_t *value)
{
    switch (type) {
    case UCS_SETTING_BOOL:
        return ucs_parse_bool(text, &value->integer);
    case UCS_SETTING_TERNARY:
        return ucs_parse_bool(text, &value->integer) ||
               ucs_parse_choice(text, ucs_ternary_names, &value->integer);
    case UCS_SETTING_INT:
        return ucs_parse_int(text, &value->integer);
    case UCS_SETTING_UINT:
    case UCS_SETTING_UINT_AUTO:
        return ucs_parse_uint(text, type == UCS_SETTING_UINT_AUTO, &value->count);
    case UCS_SETTING_SIZE:
        return ucs_text_take_size(&text, &value->size) && ucs_text_is_blank(text);
    case UCS_SETTING_SCOPED_SIZE:
        return ucs_parse_scoped_size(text, &value->scoped);
    case UCS_SETTING_TIME:
        return ucs_parse_time(text, &value->real);
    case UCS_SETTING_BANDWIDTH:
        return ucs_parse_bandwidth(text, &value->real);
    case UCS_SETTING_DOUBLE:
        return ucs_parse_double(text, &value->real);
    case UCS_SETTING_PORT_RANGE:
        return ucs_parse_ports(text, &value->ports);
    case UCS_SETTING_CURVE:
        return ucs_parse_curve(text, &value->curve);
    default:
        return choices != NULL && ucs_parse_choice(text, choices, &value->integer);
    }
}

ucs_status_t ucs_value_parse(ucs_setting_type_t type, const char *const *choices, const char *text,
                             void *value)
{
    ucs_value_t parsed = {.allowed = {.mode = 0}};
    ucs_status_t status;

    if (type == UCS_SETTING_STRING) {
        return ucs_value_clone(type, &text, value);
    }
    if (type == UCS_SETTING_NAMES) {
        status = ucs_parse_names(text, "", &parsed.names);
    } else if (type == UCS_SETTING_ALLOW_LIST) {
        status = ucs_parse_allow_list(text, &parsed.allowed);
    } else {
        status = ucs_parse_scalar(type, choices, text, &parsed) ? UCS_OK : UCS_ERR_INVALID_PARAM;
    }

    if (status == UCS_OK) {
        memcpy(value, &parsed, ucs_value_size(type));
    } else {
        ucs_value_release(type, &parsed);
    }
    return status;
}

/* Prints `decimals` decimal places, or more if that would lose digits. */
static void ucs_print_real(FILE *stream, double number, int decimals, const char *unit)
{
    locale_t previous = uselocale(ucs_c_locale());
    char text[32];

    snprintf(text, sizeof(text), "%.*f", decimals, number);
    if (fabs(strtod(text, NULL) - number) > fabs(number) * 1e-12) {
        snprintf(text, sizeof(text), "%.12g", number);
    }
    fprintf(stream, "%s%s", text, isinf(number) ? "" : unit);
    uselocale(previous);
}

static void ucs_print_names(FILE *stream, const ucs_config_names_array_t *list)
{
    for (unsigned i = 0; i < list->count; i++) {
        fprintf(stream, "%s%s", i == 0 ? "" : ",", list->names[i]);
    }
}

static void ucs_print_curve(FILE *stream, const ucs_curve_t *curve)
{
    char size[UCS_SIZE_TEXT_MAX];

    fputs(curve->count == 0 ? "auto" : "", stream);
    for (unsigned i = 0; i < curve->count; i++) {
        fprintf(stream, "%s%s:", i == 0 ? "" : ",",
                ucs_size_to_text(curve->points[i].size, size, sizeof(size)));
        ucs_print_real(stream, curve->points[i].time * 1e9, 0, "ns");
    }
}

void ucs_value_print(ucs_setting_type_t type, const char *const *choices, const void *value,
                     FILE *stream)
{
    static const char *const list_marks[] = {"all", "", "^"};
    char size[UCS_SIZE_TEXT_MAX];
    ucs_value_t v;

    memcpy(&v, value, ucs_value_size(type));
    switch (type) {
    case UCS_SETTING_BOOL:
        fputs(v.integer ? "y" : "n", stream);
        break;
    case UCS_SETTING_TERNARY:
        fputs(ucs_ternary_names[v.integer], stream);
        break;
    case UCS_SETTING_INT:
        fprintf(stream, "%d", v.integer);
        break;
    case UCS_SETTING_UINT:
    case UCS_SETTING_UINT_AUTO:
        if (v.count == UINT_MAX || (v.count == UCS_UINT_AUTO && type == UCS_SETTING_UINT_AUTO)) {
            fputs(v.count == UINT_MAX ? "inf" : "auto", stream);
        } else {
            fprintf(stream, "%u", v.count);
        }
        break;
    case UCS_SETTING_SIZE:
        fputs(ucs_size_to_text(v.size, size, sizeof(size)), stream);
        break;
    case UCS_SETTING_SCOPED_SIZE:
        fprintf(stream, "intra:%s,", ucs_size_to_text(v.scoped.intra, size, sizeof(size)));
        fprintf(stream, "inter:%s", ucs_size_to_text(v.scoped.inter, size, sizeof(size)));
        break;
    case UCS_SETTING_TIME:
        ucs_print_real(stream, v.real * 1e6, 2, "us");
        break;
    case UCS_SETTING_BANDWIDTH:
        if (v.real == UCS_BANDWIDTH_AUTO) {
            fputs("auto", stream);
        } else {
            ucs_print_real(stream, v.real / UCS_MIB, 2, "MBps");
        }
        break;
    case UCS_SETTING_DOUBLE:
        ucs_print_real(stream, v.real, 3, "");
        break;
    case UCS_SETTING_ENUM:
        fputs(choices[v.integer], stream);
        break;
    case UCS_SETTING_STRING:
        fputs(v.string != NULL ? v.string : "", stream);
        break;
    case UCS_SETTING_ALLOW_LIST:
        fputs(list_marks[v.allowed.mode], stream);
        __attribute__((fallthrough));
    case UCS_SETTING_NAMES:
        ucs_print_names(stream, &v.names);
        break;
    case UCS_SETTING_PORT_RANGE:
        fprintf(stream, "%u", v.ports.first);
        if (v.ports.last != v.ports.first) {
            fprintf(stream, "-%u", v.ports.last);
        }
        break;
    case UCS_SETTING_CURVE:
        ucs_print_curve(stream, &v.curve);
        break;
    }
}

ucs_status_t ucs_value_format(ucs_setting_type_t type, const char *const *choices,
                              const void *value, char *text, size_t max)
{
    if (max == 0) {
        return UCS_OK;
    }

    text[0] = '\0';
    FILE *stream = fmemopen(text, max, "w");
    if (stream == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    ucs_value_print(type, choices, value, stream);
    fclose(stream);
    text[max - 1] = '\0';
    return UCS_OK;
}

const char *ucs_value_syntax(ucs_setting_type_t type, const char *const *choices, char *buffer,
                             size_t max)
{
    if (type != UCS_SETTING_ENUM) {
        return ucs_value_types[type].syntax;
    }

    snprintf(buffer, max, "[");
    for (int i = 0; choices[i] != NULL; i++) {
        ucs_text_append(buffer, max, "%s%s", i == 0 ? "" : "|", choices[i]);
    }
    ucs_text_append(buffer, max, "]");
    return buffer;
}

size_t ucs_value_size(ucs_setting_type_t type)
{
    return ucs_value_types[type].size;
}

/* An allow list begins with its names, so one piece of code serves both. */
static bool ucs_value_has_names(ucs_setting_type_t type)
{
    return type == UCS_SETTING_NAMES || type == UCS_SETTING_ALLOW_LIST;
}

ucs_status_t ucs_value_clone(ucs_setting_type_t type, const void *value, void *copy)
{
    ucs_config_names_array_t names = {NULL, 0, 0};
    const ucs_config_names_array_t *list = value;

    if (type == UCS_SETTING_STRING && *(char *const *)value != NULL) {
        char *string = strdup(*(char *const *)value);

        if (string == NULL) {
            return UCS_ERR_NO_MEMORY;
        }
        *(char **)copy = string;
        return UCS_OK;
    }

    for (unsigned i = 0; ucs_value_has_names(type) && i < list->count; i++) {
        if (ucs_names_append(&names, list->names[i]) != UCS_OK) {
            ucs_value_release(UCS_SETTING_NAMES, &names);
            return UCS_ERR_NO_MEMORY;
        }
    }
    memcpy(copy, value, ucs_value_size(type));
    if (ucs_value_has_names(type)) {
        *(ucs_config_names_array_t *)copy = names;
    }
    return UCS_OK;
}

void ucs_value_release(ucs_setting_type_t type, void *value)
{
    if (type == UCS_SETTING_STRING) {
        free(*(char **)value);
    } else if (ucs_value_has_names(type)) {
        ucs_config_names_array_t *list = value;

        for (unsigned i = 0; i < list->count; i++) {
            free(list->names[i]);
        }
        free(list->names);
    }
    memset(value, 0, ucs_value_size(type));
}

int ucs_names_find(const ucs_config_names_array_t *names, const char *name)
{
    for (unsigned i = 0; i < names->count; i++) {
        if (ucs_text_is(names->names[i], name)) {
            return i;
        }
    }
    return -1;
}

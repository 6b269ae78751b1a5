/* The types of value that parser.h offers, in terms of config/value.h. */
#include <ucs/config/parser.h>
#include <ucs/config/value.h>

#include <stdlib.h>
#include <string.h>

ucs_config_array_t ucs_config_array_string = {sizeof(char *), UCS_CONFIG_TYPE_STRING};

static const char *const ucs_config_switch_names[] = {"off", "on", "auto", NULL};

/* Defines the read and write functions of a type that corresponds to a ucs_setting_type_t. */
#define UCS_CONFIG_DEFINE_TYPE(read, write, type)                                                  \
    int ucs_config_sscanf_##read(const char *text, void *value, const void *arg)                   \
    {                                                                                              \
        return ucs_value_parse(type, arg, text, value) == UCS_OK;                                  \
    }                                                                                              \
    int ucs_config_sprintf_##write(char *text, size_t max, const void *value, const void *arg)     \
    {                                                                                              \
        return ucs_value_format(type, arg, value, text, max) == UCS_OK;                            \
    }

UCS_CONFIG_DEFINE_TYPE(string, string, UCS_SETTING_STRING)
UCS_CONFIG_DEFINE_TYPE(uint, uint, UCS_SETTING_UINT)
UCS_CONFIG_DEFINE_TYPE(memunits, memunits, UCS_SETTING_SIZE)
UCS_CONFIG_DEFINE_TYPE(bool, bool, UCS_SETTING_BOOL)
UCS_CONFIG_DEFINE_TYPE(enum, enum, UCS_SETTING_ENUM)
UCS_CONFIG_DEFINE_TYPE(allow_list, allow_list, UCS_SETTING_ALLOW_LIST)

int ucs_config_sscanf_ulong(const char *text, void *value, const void *arg)
{
    return ucs_text_to_unsigned(text, ULONG_MAX, value);
}

int ucs_config_sprintf_ulong(char *text, size_t max, const void *value, const void *arg)
{
    return snprintf(text, max, "%lu", *(const unsigned long *)value) > 0;
}

/* A count that has the two special values of a size, but takes no unit. */
int ucs_config_sscanf_ulunits(const char *text, void *value, const void *arg)
{
    return ucs_text_is(text, "auto") ? ucs_config_sscanf_memunits(text, value, arg)
                                     : ucs_config_sscanf_ulong(text, value, arg);
}

int ucs_config_sprintf_ulunits(char *text, size_t max, const void *value, const void *arg)
{
    return *(const size_t *)value >= UCS_SIZE_AUTO
               ? ucs_config_sprintf_memunits(text, max, value, arg)
               : ucs_config_sprintf_ulong(text, max, value, arg);
}

int ucs_config_sscanf_ternary(const char *text, void *value, const void *arg)
{
    return !ucs_text_is(text, "auto") &&
           ucs_value_parse(UCS_SETTING_TERNARY, NULL, text, value) == UCS_OK;
}

int ucs_config_sprintf_ternary_auto(char *text, size_t max, const void *value, const void *arg)
{
    /* UCX prints yes and no in the same way as for a bool. */
    ucs_setting_type_t type =
        *(const int *)value <= UCS_YES ? UCS_SETTING_BOOL : UCS_SETTING_TERNARY;

    return ucs_value_format(type, NULL, value, text, max) == UCS_OK;
}

int ucs_config_sscanf_on_off_auto(const char *text, void *value, const void *arg)
{
    return ucs_config_sscanf_bool(text, value, NULL) ||
           ucs_config_sscanf_enum(ucs_text_is(text, "try") ? "auto" : text, value,
                                  ucs_config_switch_names);
}

int ucs_config_sprintf_on_off_auto(char *text, size_t max, const void *value, const void *arg)
{
    return ucs_config_sprintf_enum(text, max, value, ucs_config_switch_names);
}

int ucs_config_sscanf_bitmap(const char *text, void *value, const void *arg)
{
    ucs_config_names_array_t list;
    uint64_t bits = 0;
    bool valid = true;
    int index = 0;

    if (ucs_value_parse(UCS_SETTING_NAMES, NULL, text, &list) != UCS_OK) {
        return 0;
    }
    for (unsigned i = 0; i < list.count && valid; i++) {
        valid = ucs_config_sscanf_enum(list.names[i], &index, arg) && index < 64;
        bits |= UCS_BIT(index % 64);
    }
    ucs_value_release(UCS_SETTING_NAMES, &list);
    if (valid) {
        memcpy(value, &bits, sizeof(bits));
    }
    return valid;
}

int ucs_config_sprintf_bitmap(char *text, size_t max, const void *value, const void *arg)
{
    const char *const *names = arg;
    uint64_t bits;

    memcpy(&bits, value, sizeof(bits));
    snprintf(text, max, "%s", "");
    for (int i = 0; i < 64 && names[i] != NULL; i++) {
        if (bits & UCS_BIT(i)) {
            ucs_text_append(text, max, "%s%s", bits & UCS_MASK(i) ? "," : "", names[i]);
        }
    }
    return 1;
}

typedef UCS_CONFIG_ARRAY_FIELD(char, bytes) ucs_config_any_array_t;

void ucs_config_release_array(void *value, const void *arg)
{
    const ucs_config_array_t *type = arg;
    ucs_config_any_array_t *array = value;

    for (unsigned i = 0; i < array->count; i++) {
        type->parser.release(array->bytes + i * type->elem_size, type->parser.arg);
    }
    free(array->bytes);
}

/* Makes `count` elements, by reading `texts` or, if that is NULL, by cloning `originals`. */
static bool ucs_config_array_build(const ucs_config_array_t *type, unsigned count,
                                   char *const *texts, const char *originals, void *value)
{
    ucs_config_any_array_t array = {calloc(count + 1, type->elem_size), 0, 0};

    if (array.bytes == NULL) {
        return false;
    }
    for (; array.count < count; array.count++) {
        size_t at = array.count * type->elem_size;

        if (texts != NULL
                ? !type->parser.read(texts[array.count], array.bytes + at, type->parser.arg)
                : type->parser.clone(originals + at, array.bytes + at, type->parser.arg) !=
                      UCS_OK) {
            ucs_config_release_array(&array, type);
            return false;
        }
    }
    memcpy(value, &array, sizeof(array));
    return true;
}

int ucs_config_sscanf_array(const char *text, void *value, const void *arg)
{
    ucs_config_names_array_t list;

    if (ucs_value_parse(UCS_SETTING_NAMES, NULL, text, &list) != UCS_OK) {
        return 0;
    }

    bool built = ucs_config_array_build(arg, list.count, list.names, NULL, value);
    ucs_value_release(UCS_SETTING_NAMES, &list);
    return built;
}

ucs_status_t ucs_config_clone_array(const void *value, void *copy, const void *arg)
{
    const ucs_config_any_array_t *array = value;

    return ucs_config_array_build(arg, array->count, NULL, array->bytes, copy) ? UCS_OK
                                                                               : UCS_ERR_NO_MEMORY;
}

int ucs_config_sprintf_array(char *text, size_t max, const void *value, const void *arg)
{
    const ucs_config_array_t *type = arg;
    const ucs_config_any_array_t *array = value;
    char element[PATH_MAX];

    snprintf(text, max, "%s", "");
    for (unsigned i = 0; i < array->count; i++) {
        if (!type->parser.write(element, sizeof(element), array->bytes + i * type->elem_size,
                                type->parser.arg)) {
            return 0;
        }
        ucs_text_append(text, max, "%s%s", i == 0 ? "" : ",", element);
    }
    return 1;
}

ucs_status_t ucs_config_clone_string(const void *value, void *copy, const void *arg)
{
    return ucs_value_clone(UCS_SETTING_STRING, value, copy);
}

ucs_status_t ucs_config_clone_int(const void *value, void *copy, const void *arg)
{
    return ucs_value_clone(UCS_SETTING_INT, value, copy);
}

ucs_status_t ucs_config_clone_uint(const void *value, void *copy, const void *arg)
{
    return ucs_value_clone(UCS_SETTING_UINT, value, copy);
}

ucs_status_t ucs_config_clone_ulong(const void *value, void *copy, const void *arg)
{
    return ucs_value_clone(UCS_SETTING_SIZE, value, copy);
}

ucs_status_t ucs_config_clone_allow_list(const void *value, void *copy, const void *arg)
{
    return ucs_value_clone(UCS_SETTING_ALLOW_LIST, value, copy);
}

ucs_status_t ucs_config_clone_log_comp(const void *value, void *copy, const void *arg)
{
    /* The level and the name; the file filter is not owned by the value. */
    memcpy(copy, value,
           offsetof(ucs_log_component_config_t, name) + sizeof(ucs_global_opts.log_component.name));
    return UCS_OK;
}

void ucs_config_release_nop(void *value, const void *arg)
{
}

void ucs_config_release_string(void *value, const void *arg)
{
    ucs_value_release(UCS_SETTING_STRING, value);
}

void ucs_config_release_allow_list(void *value, const void *arg)
{
    ucs_value_release(UCS_SETTING_ALLOW_LIST, value);
}

void ucs_config_doc_nop(ucs_string_buffer_t *doc, const void *arg)
{
}

void ucs_config_help_generic(char *text, size_t max, const void *arg)
{
    snprintf(text, max, "%s", (const char *)arg);
}

void ucs_config_help_enum(char *text, size_t max, const void *arg)
{
    ucs_value_syntax(UCS_SETTING_ENUM, arg, text, max);
}

static void ucs_config_help_list(char *text, size_t max, ucs_config_help_func_t *element,
                                 const void *arg)
{
    size_t length = snprintf(text, max, "comma-separated list of: ");

    if (length < max) {
        element(text + length, max - length, arg);
    }
}

void ucs_config_help_bitmap(char *text, size_t max, const void *arg)
{
    ucs_config_help_list(text, max, ucs_config_help_enum, arg);
}

void ucs_config_help_array(char *text, size_t max, const void *arg)
{
    const ucs_config_array_t *type = arg;

    ucs_config_help_list(text, max, type->parser.help, type->parser.arg);
}

void ucs_config_help_allow_list(char *text, size_t max, const void *arg)
{
    ucs_config_help_generic(text, max, ucs_value_syntax(UCS_SETTING_ALLOW_LIST, NULL, text, max));
}

void ucs_config_help_table(char *text, size_t max, const void *arg)
{
    ucs_config_help_generic(text, max, "NAME=value;NAME=value");
}

/*
 * A configuration parser for libraries, such as UCC, that describe their own variables in tables.
 * It keeps no state. UCX_* variables of our own go through config/settings.h instead.
 */
#ifndef UCS_CONFIG_PARSER_H
#define UCS_CONFIG_PARSER_H

#include <ucs/config/types.h>
#include <ucs/datastruct/list.h>
#include <ucs/debug/log_def.h>
#include <ucs/type/status.h>

#include <stdio.h>

BEGIN_C_DECLS

typedef struct ucs_string_buffer ucs_string_buffer_t;

/* The operations of a type of value. Each gets `arg`. An int result is 0 on failure. */
typedef int ucs_config_read_func_t(const char *text, void *value, const void *arg);
typedef int ucs_config_write_func_t(char *text, size_t max, const void *value, const void *arg);
typedef ucs_status_t ucs_config_clone_func_t(const void *value, void *copy, const void *arg);
typedef void ucs_config_release_func_t(void *value, const void *arg);
typedef void ucs_config_help_func_t(char *text, size_t max, const void *arg);
typedef void ucs_config_doc_func_t(ucs_string_buffer_t *doc, const void *arg);

typedef struct ucs_config_parser {
    ucs_config_read_func_t *read;
    ucs_config_write_func_t *write;
    ucs_config_clone_func_t *clone;
    ucs_config_release_func_t *release;
    ucs_config_help_func_t *help;
    ucs_config_doc_func_t *doc;
    const void *arg;
} ucs_config_parser_t;

/* The element of a UCS_CONFIG_ARRAY_FIELD. */
typedef struct ucs_config_array {
    size_t elem_size;
    ucs_config_parser_t parser;
} ucs_config_array_t;

/*
 * A table ends with a NULL name. A field with no default is another name for the one at its offset.
 * A field of UCS_CONFIG_TYPE_TABLE embeds a table: its name is one more prefix under which the
 * inner fields can be set, and its default, "A=1;B=2", overrides theirs.
 */
typedef struct ucs_config_field {
    const char *name;
    const char *dfl_value;
    const char *doc;
    size_t offset;
    ucs_config_parser_t parser;
} ucs_config_field_t;

/* The offset of a field that no longer exists. */
#define UCS_CONFIG_DEPRECATED_FIELD_OFFSET SIZE_MAX

typedef enum {
    UCS_CONFIG_TABLE_FLAG_LOADED = UCS_BIT(0)
} ucs_config_table_flags_t;

typedef struct ucs_config_global_list_entry {
    const char *name;
    const char *prefix;
    ucs_config_field_t *table;
    size_t size;
    ucs_list_link_t list;
    uint8_t flags;
} ucs_config_global_list_entry_t;

ucs_config_read_func_t ucs_config_sscanf_string, ucs_config_sscanf_uint, ucs_config_sscanf_ulong,
    ucs_config_sscanf_ulunits, ucs_config_sscanf_memunits, ucs_config_sscanf_bool,
    ucs_config_sscanf_ternary, ucs_config_sscanf_on_off_auto, ucs_config_sscanf_enum,
    ucs_config_sscanf_bitmap, ucs_config_sscanf_array, ucs_config_sscanf_allow_list,
    ucs_config_sscanf_table;

ucs_config_write_func_t ucs_config_sprintf_string, ucs_config_sprintf_uint,
    ucs_config_sprintf_ulong, ucs_config_sprintf_ulunits, ucs_config_sprintf_memunits,
    ucs_config_sprintf_bool, ucs_config_sprintf_ternary_auto, ucs_config_sprintf_on_off_auto,
    ucs_config_sprintf_enum, ucs_config_sprintf_bitmap, ucs_config_sprintf_array,
    ucs_config_sprintf_allow_list;

ucs_config_clone_func_t ucs_config_clone_string, ucs_config_clone_int, ucs_config_clone_uint,
    ucs_config_clone_ulong, ucs_config_clone_log_comp, ucs_config_clone_array,
    ucs_config_clone_allow_list, ucs_config_clone_table;

ucs_config_release_func_t ucs_config_release_nop, ucs_config_release_string,
    ucs_config_release_array, ucs_config_release_allow_list, ucs_config_release_table;

ucs_config_help_func_t ucs_config_help_generic, ucs_config_help_enum, ucs_config_help_bitmap,
    ucs_config_help_array, ucs_config_help_allow_list, ucs_config_help_table;

ucs_config_doc_func_t ucs_config_doc_nop;

extern ucs_config_array_t ucs_config_array_string;

#define UCS_CONFIG_TYPE(read, write, clone, release, help, arg)                                    \
    {                                                                                              \
        ucs_config_sscanf_##read, ucs_config_sprintf_##write, ucs_config_clone_##clone,            \
            ucs_config_release_##release, ucs_config_help_##help, ucs_config_doc_nop, arg          \
    }

#define UCS_CONFIG_TYPE_STRING UCS_CONFIG_TYPE(string, string, string, string, generic, "string")
#define UCS_CONFIG_TYPE_UINT   UCS_CONFIG_TYPE(uint, uint, uint, nop, generic, "unsigned integer")
#define UCS_CONFIG_TYPE_ULONG  UCS_CONFIG_TYPE(ulong, ulong, ulong, nop, generic, "unsigned long")
#define UCS_CONFIG_TYPE_ULUNITS                                                                    \
    UCS_CONFIG_TYPE(ulunits, ulunits, ulong, nop, generic, "number, \"inf\" or \"auto\"")
#define UCS_CONFIG_TYPE_MEMUNITS                                                                   \
    UCS_CONFIG_TYPE(memunits, memunits, ulong, nop, generic, "size, \"inf\" or \"auto\"")
#define UCS_CONFIG_TYPE_BOOL UCS_CONFIG_TYPE(bool, bool, int, nop, generic, "<y|n>")
#define UCS_CONFIG_TYPE_TERNARY                                                                    \
    UCS_CONFIG_TYPE(ternary, ternary_auto, int, nop, generic, "<yes|no|try>")
#define UCS_CONFIG_TYPE_ON_OFF_AUTO                                                                \
    UCS_CONFIG_TYPE(on_off_auto, on_off_auto, int, nop, generic, "<on|off|auto>")
#define UCS_CONFIG_TYPE_ENUM(names)   UCS_CONFIG_TYPE(enum, enum, uint, nop, enum, names)
#define UCS_CONFIG_TYPE_BITMAP(names) UCS_CONFIG_TYPE(bitmap, bitmap, ulong, nop, bitmap, names)
#define UCS_CONFIG_TYPE_LOG_COMP                                                                   \
    UCS_CONFIG_TYPE(enum, enum, log_comp, nop, enum, ucs_log_level_names)
#define UCS_CONFIG_TYPE_ARRAY(name)                                                                \
    UCS_CONFIG_TYPE(array, array, array, array, array, &ucs_config_array_##name)
#define UCS_CONFIG_TYPE_STRING_ARRAY UCS_CONFIG_TYPE_ARRAY(string)
#define UCS_CONFIG_TYPE_ALLOW_LIST                                                                 \
    UCS_CONFIG_TYPE(allow_list, allow_list, allow_list, allow_list, allow_list,                    \
                    &ucs_config_array_string)
#define UCS_CONFIG_TYPE_TABLE(fields)                                                              \
    {                                                                                              \
        ucs_config_sscanf_table, NULL, ucs_config_clone_table, ucs_config_release_table,           \
            ucs_config_help_table, ucs_config_doc_nop, fields                                      \
    }

/*
 * Fills `opts` from the defaults, then from ucx.conf and the environment. With an `env_prefix` of
 * "OMPI_UCC_", variables that begin with "UCC_" apply too, with lower precedence. A bad value is
 * logged; unless errors are ignored, the call then fails and leaves nothing to release.
 */
ucs_status_t ucs_config_parser_fill_opts(void *opts, ucs_config_global_list_entry_t *entry,
                                         const char *env_prefix, int ignore_errors);

/* Sets the fields whose prefixed names match the glob `name`; UCS_ERR_NO_ELEM if none does. */
ucs_status_t ucs_config_parser_set_value(void *opts, ucs_config_field_t *fields, const char *prefix,
                                         const char *name, const char *value);

/* Prints the variables whose names contain `filter`, or all if it is NULL. */
void ucs_config_parser_print_opts(FILE *stream, const char *title, const void *opts,
                                  ucs_config_field_t *fields, const char *table_prefix,
                                  const char *prefix, ucs_config_print_flags_t flags,
                                  const char *filter);

/* Frees what the values own, but not `opts` itself. */
void ucs_config_parser_release_opts(void *opts, ucs_config_field_t *fields);

END_C_DECLS

#endif

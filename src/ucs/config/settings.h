/*
 * UCX_* configuration. A constant table describes a plain struct, and these calls fill, change and
 * print such structs. The caller serialises access to each struct.
 *
 *     static const ucs_setting_t fields[] = {
 *         {"SNDBUF", "auto", "Size of the send buffer of a socket.", UCS_SETTING_SIZE,
 *          offsetof(tcp_config_t, sndbuf), NULL},
 *         {0}};
 *     static const ucs_settings_table_t table = {
 *         .title = "TCP", .prefix = "TCP_", .size = sizeof(tcp_config_t), .fields = fields};
 */
#pragma once

#include <ucs/config/types.h>
#include <ucs/datastruct/curve.h>
#include <ucs/sys/sys.h>

#include <limits.h>
#include <stdio.h>

BEGIN_C_DECLS

/* Each with the C type of its field, and examples. */
typedef enum {
    UCS_SETTING_BOOL,        /* int: y, yes, on, 1, n, no, off, 0 */
    UCS_SETTING_TERNARY,     /* ucs_ternary_auto_value_t: the same, try, auto */
    UCS_SETTING_INT,         /* int */
    UCS_SETTING_UINT,        /* unsigned: 7, 0x7f, inf (UINT_MAX) */
    UCS_SETTING_UINT_AUTO,   /* unsigned: the same, auto (UCS_UINT_AUTO) */
    UCS_SETTING_SIZE,        /* size_t: 8k, 1.5M, inf (UCS_SIZE_INF), auto (UCS_SIZE_AUTO) */
    UCS_SETTING_SCOPED_SIZE, /* ucs_scoped_size_t: 8k, or intra:1k,inter:auto */
    UCS_SETTING_TIME,        /* double, seconds: 10us, 2s, inf (INFINITY), auto (the default) */
    UCS_SETTING_BANDWIDTH,   /* double, bytes/s: 100Gbps, 12GB/s, auto (UCS_BANDWIDTH_AUTO) */
    UCS_SETTING_DOUBLE,      /* double */
    UCS_SETTING_ENUM,        /* int or an enum: an index into `choices` */
    UCS_SETTING_STRING,      /* char * */
    UCS_SETTING_NAMES,       /* ucs_config_names_array_t: a,b */
    UCS_SETTING_ALLOW_LIST,  /* ucs_config_allow_list_t: all, or a,b or ^a,b */
    UCS_SETTING_PORT_RANGE,  /* ucs_port_range_t: 5000, 5000-5100 */
    UCS_SETTING_CURVE        /* ucs_curve_t: 8k:1us,1M:90us, or auto (no point) */
} ucs_setting_type_t;

#define UCS_UINT_AUTO      (UINT_MAX - 1)
#define UCS_BANDWIDTH_AUTO (-2.0)

/* One size for peers on this host, and one for the others. */
typedef struct {
    size_t intra;
    size_t inter;
} ucs_scoped_size_t;

/* Both ends are included. */
typedef struct {
    unsigned first;
    unsigned last;
} ucs_port_range_t;

typedef struct {
    const char *name; /* without "UCX_" and the prefix of the table */
    const char *default_text;
    const char *doc; /* lines separated by \n */
    ucs_setting_type_t type;
    size_t offset;
    const char *const *choices; /* for an enum; ends with NULL */
} ucs_setting_t;

#define UCS_SETTINGS_MAX_FALLBACKS 4

typedef struct {
    const char *title;  /* printed as "TITLE configuration" */
    const char *prefix; /* "TCP_", or "" */
    /* Other prefixes under which the fields can be set, in order of falling precedence. */
    const char *fallbacks[UCS_SETTINGS_MAX_FALLBACKS];
    size_t size;                 /* of the struct */
    const ucs_setting_t *fields; /* ends with a NULL name */
} ucs_settings_table_t;

/* Returns a prefix of the table, or NULL. Rank 0 has the highest precedence. */
const char *ucs_settings_prefix(const ucs_settings_table_t *table, int rank);

/* UCX has two names for a few settings. Returns the one in our tables, or else `name`. */
const char *ucs_settings_unalias(const char *name);

/*
 * Zeroes the struct and fills it. Given an `env_prefix` such as "MPI", MPI_UCX_X overrides UCX_X.
 * Next, the table's prefix overrides its fallbacks. Last, the environment overrides ucx.conf. A bad
 * value is logged and gets UCS_ERR_INVALID_PARAM. After a failure there is nothing to release.
 */
ucs_status_t ucs_settings_read(const ucs_settings_table_t *table, const char *env_prefix,
                               void *config);

/*
 * `name` goes without "UCX_", and with the prefix of the table, a fallback or no prefix. An unknown
 * name gets a silent UCS_ERR_NO_ELEM. A bad value is logged, and leaves the field as it was.
 */
ucs_status_t ucs_settings_set(const ucs_settings_table_t *table, void *config, const char *name,
                              const char *text);

/* Takes the same names as ucs_settings_set(). Text that does not fit is cut short. */
ucs_status_t ucs_settings_get(const ucs_settings_table_t *table, const void *config,
                              const char *name, char *text, size_t max);

/* A deep copy into uninitialised memory. After a failure there is nothing to release. */
ucs_status_t ucs_settings_clone(const ucs_settings_table_t *table, const void *config, void *copy);

/* With a NULL `title`, the header comes from the table. */
void ucs_settings_print(const ucs_settings_table_t *table, const void *config, FILE *stream,
                        const char *title, ucs_config_print_flags_t flags);

/* Prints the comment that goes above a variable, as far as its "syntax:" line. */
void ucs_settings_print_doc(FILE *stream, const char *doc, const char *syntax);

/* Frees what the fields own, but not the struct. Harmless on a zeroed or released one. */
void ucs_settings_release(const ucs_settings_table_t *table, void *config);

/* All the settings that there are, whether or not they are in use. The global ones are implied. */
typedef struct {
    const ucs_settings_table_t *const *tables; /* NULL entries are skipped */
    unsigned table_count;
    const char *printed; /* NULL, or more settings as NAME=value lines from ucp_config_print */
} ucs_settings_catalog_t;

/* A variable that sets nothing. */
typedef struct {
    const char *name;
    bool is_known;          /* UCX has it; otherwise it is misspelt */
    const char *suggestion; /* NULL if it is known, or if no name is near */
} ucs_settings_unused_t;

typedef void (*ucs_settings_unused_cb_t)(const ucs_settings_unused_t *unused, void *arg);

/* Such a callback, which logs each name once for the process. It does not use `arg`. */
void ucs_settings_log_unused(const ucs_settings_unused_t *unused, void *arg);

/*
 * Reports, once each, the UCX_X and PREFIX_UCX_X of the environment and ucx.conf that are unused.
 */
void ucs_settings_find_unused(const ucs_settings_catalog_t *catalog, const char *env_prefix,
                              ucs_settings_unused_cb_t report, void *arg);

/* Reports `name` if it would set nothing when given to ucs_settings_set with any of the tables. */
void ucs_settings_check_name(const ucs_settings_catalog_t *catalog, const char *name,
                             ucs_settings_unused_cb_t report, void *arg);

/* The index of `name` in a list, whatever its case, or -1. */
int ucs_names_find(const ucs_config_names_array_t *names, const char *name);

END_C_DECLS

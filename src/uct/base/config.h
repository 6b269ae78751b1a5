/* What the opaque configuration objects of the UCT API point to, for ucp and the tools. */
#pragma once

#include <ucs/config/settings.h>

typedef struct {
    const ucs_settings_table_t *table; /* NULL if there is nothing to set */
    _Alignas(16) char values[];        /* the struct that the table describes */
} uct_config_t;

/* The properties of the machine that a [section] of ucx.conf can be conditional on. */
#pragma once

#include <ucs/sys/compiler.h>

BEGIN_C_DECLS

#define UCS_MACHINE_FACT_MAX 128

/* Gets "CPU vendor", "CPU model" or "Product name", spelt as in UCX. False for any other name. */
bool ucs_machine_fact(const char *name, char value[UCS_MACHINE_FACT_MAX]);

END_C_DECLS

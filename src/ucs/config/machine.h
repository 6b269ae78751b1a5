/* What a [section] of ucx.conf may ask about the machine. */
#ifndef UCS_CONFIG_MACHINE_H
#define UCS_CONFIG_MACHINE_H

#include <ucs/sys/compiler.h>

BEGIN_C_DECLS

#define UCS_MACHINE_FACT_MAX 128

/* Answers "CPU vendor", "CPU model" or "Product name" in UCX's words. False for other questions. */
bool ucs_machine_fact(const char *question, char answer[UCS_MACHINE_FACT_MAX]);

END_C_DECLS

#endif

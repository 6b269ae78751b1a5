/* The variables that the ucx.conf files set. */
#ifndef UCS_CONFIG_FILE_H
#define UCS_CONFIG_FILE_H

#include <ucs/sys/compiler.h>

BEGIN_C_DECLS

/*
 * Shaped like `environ`: NAME=value strings up to a NULL. A later one beats an earlier one. Each
 * library reads the files once, on the first call from any thread.
 */
char *const *ucs_config_file_variables(void);

END_C_DECLS

#endif

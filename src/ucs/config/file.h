/* The variables that the ucx.conf files set. */
#ifndef UCS_CONFIG_FILE_H
#define UCS_CONFIG_FILE_H

#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

/* Each library reads the files once, from any thread, or again after a shortage. */
ucs_status_t ucs_config_file_load(void);

/* Loads them. Shaped like `environ`: NAME=value strings up to a NULL. The last one wins. */
char *const *ucs_config_file_variables(void);

END_C_DECLS

#endif

/* The variables that the ucx.conf files set. */
#pragma once

#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

/*
 * Reads the files, unless that has been done. Any thread may call it. If memory or descriptors run
 * out it fails, and the next call tries again.
 */
ucs_status_t ucs_config_file_load(void);

/*
 * The constructor of libucs calls this once it has read the global settings. The next load reads
 * the files afresh, so a program may set UCX_CONFIG_DIR or change directory before its first call.
 */
void ucs_config_file_library_loaded(void);

/* Loads them. Shaped like `environ`: NAME=value strings up to a NULL. The last one wins. */
char *const *ucs_config_file_variables(void);

END_C_DECLS

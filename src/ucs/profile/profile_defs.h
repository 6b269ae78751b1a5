/* The part of UCX's profiler that a library calls even if built with no profiling points. */
#ifndef UCS_PROFILE_PROFILE_DEFS_H
#define UCS_PROFILE_PROFILE_DEFS_H

#include <ucs/type/status.h>

BEGIN_C_DECLS

enum {
    UCS_PROFILE_MODE_ACCUM,
    UCS_PROFILE_MODE_LOG,
    UCS_PROFILE_MODE_LAST
};

extern const char *ucs_profile_mode_names[];

typedef struct ucs_profile_context ucs_profile_context_t;

/* Nothing can be recorded, so any mode gets a warning and UCS_ERR_UNSUPPORTED. */
ucs_status_t ucs_profile_init(unsigned profile_mode, const char *file_name, size_t max_file_size,
                              ucs_profile_context_t **ctx_p);

/* Takes what ucs_profile_init stored, even after a failure. */
void ucs_profile_cleanup(ucs_profile_context_t *ctx);

END_C_DECLS

#endif

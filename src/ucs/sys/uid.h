/* The identity of the host, for outside libraries. */
#ifndef UCS_SYS_UID_H
#define UCS_SYS_UID_H

#include <ucs/sys/compiler_def.h>

BEGIN_C_DECLS

/* Equal in processes that can share memory. */
uint64_t ucs_get_system_id(void);

END_C_DECLS

#endif

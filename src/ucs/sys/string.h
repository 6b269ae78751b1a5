/* Sizes as text, and a bounded copy, for outside libraries. */
#ifndef UCS_SYS_STRING_H
#define UCS_SYS_STRING_H

#include <ucs/type/status.h>

BEGIN_C_DECLS

#define UCS_MEMUNITS_INF  SIZE_MAX
#define UCS_MEMUNITS_AUTO (SIZE_MAX - 1)
#define UCS_ULUNITS_INF   UCS_MEMUNITS_INF
#define UCS_ULUNITS_AUTO  UCS_MEMUNITS_AUTO

/* Reads text such as 8k, inf or auto into a size_t. */
ucs_status_t ucs_str_to_memunits(const char *buf, void *dest);

/* These write "8K" and "8K..inf", and return `buf`. A range of one size is written as that size. */
char *ucs_memunits_to_str(size_t value, char *buf, size_t max);
const char *ucs_memunits_range_str(size_t range_start, size_t range_end, char *buf, size_t max);

/* Copies at most len - 1 characters and adds a NUL. `src` need not have one that early. */
char *ucs_strncpy_safe(char *dst, const char *src, size_t len);

END_C_DECLS

#endif

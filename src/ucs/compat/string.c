/* The services of sys/sys.h under the names that outside libraries import. */
#include <ucs/config/value.h>
#include <ucs/sys/string.h>
#include <ucs/sys/uid.h>

#include <string.h>

ucs_status_t ucs_str_to_memunits(const char *buf, void *dest)
{
    return ucs_size_from_text(buf, dest);
}

char *ucs_memunits_to_str(size_t value, char *buf, size_t max)
{
    return ucs_size_to_text(value, buf, max);
}

const char *ucs_memunits_range_str(size_t range_start, size_t range_end, char *buf, size_t max)
{
    char end[UCS_SIZE_TEXT_MAX];

    ucs_size_to_text(range_start, buf, max);
    if (range_end != range_start) {
        ucs_text_append(buf, max, "..%s", ucs_size_to_text(range_end, end, sizeof(end)));
    }
    return buf;
}

char *ucs_strncpy_safe(char *dst, const char *src, size_t len)
{
    if (len > 0) {
        size_t length = strnlen(src, len - 1);

        memmove(dst, src, length);
        dst[length] = '\0';
    }
    return dst;
}

uint64_t ucs_get_system_id(void)
{
    return ucs_sys_host_id();
}

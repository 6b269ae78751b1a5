#include <ucs/sys/same_build.h>

/* The loader fills in constant pointers before the table of imported functions. */
static const void *const ucs_same_build_reference __attribute__((used)) =
    &laneway_needs_its_own_libucs_check_LD_LIBRARY_PATH;

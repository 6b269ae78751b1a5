/* The calls that work before cuInit(): the driver's version, its functions and its error names. */
#include "driver.h"

#include <string.h>

#define DRIVER_VERSION 13000

CUresult cuDriverGetVersion(int *version)
{
    ENTER(NEEDS_NOTHING);
    *version = DRIVER_VERSION;
    return CUDA_SUCCESS;
}

static CUresult error_name(CUresult error, const char **text)
{
#define NAME_CASE(name, value)                                                                     \
    case name:                                                                                     \
        *text = #name;                                                                             \
        return CUDA_SUCCESS;

    switch (error) {
        CUDA_RESULTS(NAME_CASE)
    default:
        *text = NULL;
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuGetErrorName(CUresult error, const char **text)
{
    return error_name(error, text);
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    return error_name(error, text);
}

/* Picks the newest signature that the version has. Finding none is not an error. */
static CUresult look_up(const char *name, void **function, int version,
                        CUdriverProcAddressQueryResult *status)
{
#define ENTRY(name, suffix, since, ...) {#name, since, name##suffix},
    static const struct {
        const char *name;
        int since;
        void *function;
    } entries[] = {CUDA_FUNCTIONS(ENTRY)};

    REQUIRE(version <= DRIVER_VERSION, CUDA_ERROR_INVALID_VALUE);
    *function = NULL;
    *status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    for (size_t i = 0; i < sizeof(entries) / sizeof(entries[0]); i++) {
        if (strcmp(entries[i].name, name) == 0) {
            *function = entries[i].since <= version ? entries[i].function : *function;
            *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS
                                : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags)
{
    ENTER(NEEDS_NOTHING);
    TRY(look_up(name, function, version, &(int){0}));
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status)
{
    ENTER(NEEDS_NOTHING);
    return look_up(name, function, version, status ? status : &(int){0});
}

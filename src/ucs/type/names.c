/*
 * The names of the public enums' values. Programs print and compare them, so they are part of the
 * ABI.
 */
#include <ucs/debug/log_def.h>
#include <ucs/memory/memory_type.h>
#include <ucs/sys/same_build.h>
#include <ucs/type/thread_mode.h>

const char laneway_needs_its_own_libucs_check_LD_LIBRARY_PATH;

const char *ucs_thread_mode_names[] = {"single", "serialized", "multi", NULL};

const char *ucs_async_mode_names[] = {"signal", "thread_spinlock", "thread_mutex", "poll", NULL};

const char *ucs_log_level_names[] = {"FATAL", "ERROR", "WARN",  "DIAG", "INFO", "DEBUG", "TRACE",
                                     "REQ",   "DATA",  "ASYNC", "FUNC", "POLL", NULL,    "PRINT"};

const char *ucs_memory_type_names[] = {"host",         "cuda",  "cuda-managed", "rocm",
                                       "rocm-managed", "rdma",  "ze-host",      "ze-device",
                                       "ze-managed",   "gaudi", "unknown",      NULL};

const char *ucs_memory_type_descs[] = {"host memory",
                                       "CUDA device memory",
                                       "CUDA managed memory",
                                       "ROCm device memory",
                                       "ROCm managed memory",
                                       "memory on an RDMA device",
                                       "Level Zero host memory",
                                       "Level Zero device memory",
                                       "Level Zero managed memory",
                                       "Gaudi device memory",
                                       "unknown memory"};

static const char *const ucs_error_texts[] = {
    [-UCS_OK] = "Success",
    [-UCS_ERR_NO_MESSAGE] = "No pending message",
    [-UCS_ERR_NO_RESOURCE] = "No resources are available to initiate the operation",
    [-UCS_ERR_IO_ERROR] = "Input/output error",
    [-UCS_ERR_NO_MEMORY] = "Out of memory",
    [-UCS_ERR_INVALID_PARAM] = "Invalid parameter",
    [-UCS_ERR_UNREACHABLE] = "Destination is unreachable",
    [-UCS_ERR_INVALID_ADDR] = "Address not valid",
    [-UCS_ERR_NOT_IMPLEMENTED] = "Function not implemented",
    [-UCS_ERR_MESSAGE_TRUNCATED] = "Message truncated",
    [-UCS_ERR_NO_PROGRESS] = "No progress",
    [-UCS_ERR_BUFFER_TOO_SMALL] = "Provided buffer is too small",
    [-UCS_ERR_NO_ELEM] = "No such element",
    [-UCS_ERR_SOME_CONNECTS_FAILED] = "Failed to connect some of the requested endpoints",
    [-UCS_ERR_NO_DEVICE] = "No such device",
    [-UCS_ERR_BUSY] = "Device is busy",
    [-UCS_ERR_CANCELED] = "Request canceled",
    [-UCS_ERR_SHMEM_SEGMENT] = "Shared memory error",
    [-UCS_ERR_ALREADY_EXISTS] = "Element already exists",
    [-UCS_ERR_OUT_OF_RANGE] = "Index out of range",
    [-UCS_ERR_TIMED_OUT] = "Operation timed out",
    [-UCS_ERR_EXCEEDS_LIMIT] = "User-defined limit was reached",
    [-UCS_ERR_UNSUPPORTED] = "Unsupported operation",
    [-UCS_ERR_REJECTED] = "Operation rejected by remote peer",
    [-UCS_ERR_NOT_CONNECTED] = "Endpoint is not connected",
    [-UCS_ERR_CONNECTION_RESET] = "Connection reset by remote peer",
};

const char *ucs_status_string(ucs_status_t status)
{
    if (status <= 0 && -status < (int)ucs_static_array_size(ucs_error_texts)) {
        return ucs_error_texts[-status];
    }
    if (status == UCS_INPROGRESS) {
        return "Operation in progress";
    }
    return status == UCS_ERR_ENDPOINT_TIMEOUT ? "Endpoint timeout" : "Unknown error";
}

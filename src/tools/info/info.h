/* The parts of ucx_info. Each prints one topic, and ends the program with one line if it cannot. */
#ifndef TOOLS_INFO_INFO_H
#define TOOLS_INFO_INFO_H

#include <ucs/config/types.h>
#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

typedef enum {
    INFO_PEER_SELF,
    INFO_PEER_INTRA,
    INFO_PEER_INTER
} info_peer_t;

/* What to show of UCP, and how to set it up. */
typedef struct {
    bool context;
    bool worker;
    bool endpoint;
    const char *memory; /* SIZE[,TYPE], or NULL */
    uint64_t features;
    bool handle_errors;
    size_t endpoint_count;
    size_t processes_per_host;
    info_peer_t peer;
} info_ucp_request_t;

/* Made from config.h and config.status by the build. The list ends with NULL. */
extern const char info_configure_arguments[];
extern const char *const info_build_macros[][2];

__attribute__((noreturn)) void info_fail(const char *format, ...) UCS_F_PRINTF(1, 2);

/* Fails with "cannot ACTION: STATUS" unless the status is UCS_OK. */
void info_check(ucs_status_t status, const char *action);

/* LD_LIBRARY_PATH may have given us UCX itself. */
bool info_library_is_ours(void);

void info_print_version(void);
void info_print_build(void);
void info_print_system(void);
void info_print_topology(void);

/* `device_types` is a set of UCS_BIT(uct_device_type_t). `transport` is NULL for all. */
void info_print_devices(const char *transport, unsigned device_types);
void info_print_ucp(const info_ucp_request_t *request, unsigned device_types);

/* With a `filter`, only the settings that have it in their name. */
void info_print_config(ucs_config_print_flags_t flags, const char *filter);

#endif

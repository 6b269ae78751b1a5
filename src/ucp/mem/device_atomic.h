/*
 * The atomic domain of device memory. A word is copied out, updated and copied in again, and the
 * process does one such atomic at a time. Any worker that waits for its own atomic advances the one
 * in progress, so none depends on another worker's progress. Any thread may call these.
 */
#pragma once

#include <ucp/mem/data.h>
#include <ucp/wire/message.h>

typedef struct {
    ucs_list_link_t link;
    const ucp_data_t *word; /* from ucp_data_init_region() */
    const ucp_wire_atomic_t *atomic;
    uint64_t old;
    ucs_status_t status;
} ucp_device_atomic_t;

/* The struct, and what it points to, must last until ucp_device_atomic_test() gives a result. */
void ucp_device_atomic_post(ucp_device_atomic_t *operation);

/* Returns UCS_INPROGRESS, or the result. */
ucs_status_t ucp_device_atomic_test(const ucp_device_atomic_t *operation);

/* Gives back the queues, unless an atomic is in progress. */
void ucp_device_atomics_rest(void);

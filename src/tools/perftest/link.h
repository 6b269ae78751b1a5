/*
 * The link: the TCP control connection to the peer, and the thread that watches it. That thread
 * ends the program when the peer fails, dies or falls silent, or the test stalls, so that the
 * measured loops need no check of their own. In loopback, what is sent comes back.
 */
#pragma once

#include <tools/perftest/socket.h>

typedef enum {
    PERF_SERVER,
    PERF_CLIENT,
    PERF_LOOPBACK
} perf_role_t;

/* Only notes who the peer is; from now on a client that fails tries to tell its server. */
void perf_link_init(perf_role_t role, const perf_server_t *server);

void perf_link_open(void);

/* Returns when the peer, too, has got this far. */
void perf_link_close(void);

void perf_link_send(const void *data, size_t length);

/* Whether perf_link_receive() would return at once. Makes no system call. */
bool perf_link_has_message(void);

/* The next message, followed by a NUL, for the caller to free. `length` may be NULL. */
void *perf_link_receive(size_t *length);

/* Sends, and receives what the peer sent at the same point. */
void *perf_link_exchange(const void *data, size_t length);

/* The same for a value that has one size on both sides, and is replaced by the peer's. */
void perf_link_swap(void *value, size_t length);

/* Tells the watcher that the test is making progress. A message from the peer does so too. */
void perf_link_note_progress(void);

/*
 * Extends the stall time-out by the time that a slow network needs for `bytes`. `hint` is appended
 * to the time-out's message.
 */
void perf_link_allow_for(double bytes, const char *hint);

/* For perf_fail(): sends the line to the peer, if it can be reached. */
void perf_link_send_failure(const char *line);

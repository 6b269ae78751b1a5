/*
 * Two processes that run one case on the public API: a parent, and the peer that it starts.
 * A check that fails ends its process, and the parent fails with its peer.
 */
#ifndef TEST_LIMITS_PAIR_H
#define TEST_LIMITS_PAIR_H

#include "../../clients/client.h"

#include <ucp/api/ucp.h>

#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#define MiB (1024 * 1024UL)

#define EXPECT(condition) EXPECT_EQ((condition) != 0, true)

/* Calls progress until the condition holds. With the option "asleep", only when woken. */
#define AWAIT(condition)                                                                           \
    while (!(condition))                                                                           \
    step()

extern bool is_parent;
extern pid_t peer; /* in the parent; 0 once it has been reaped */
extern bool peer_may_die;

extern ucp_context_h context;
extern ucp_worker_h worker;
extern ucp_ep_h ep;
extern ucp_address_t *peer_address;
extern unsigned failures; /* calls of the error handler */
extern ucs_status_t failure;
extern unsigned wakes;

/* Whether the command line has this word behind the name of the case. */
bool has(const char *option);
double now_s(void);
void shell(const char *command);

/* A socket between the two, apart from the library. None of these calls progress. */
void tell(const void *data, size_t size);
void hear(void *data, size_t size);
void nudge(void);
void await_nudge(void);

/* These do. In meet(), both wait for each other. */
void meet(void);
void await_nudge_in_progress(void);
void step(void);

ucs_status_t open_worker(void);
void close_worker(void);
void swap_addresses(void);
ucs_status_t open_ep(void);

/* The peer listens on this port of $PEER_IP or loopback, and the parent connects. */
enum {
    LISTENER_PORT = 13337
};
void start_listening(void);
void dial(void);

/* All of the above, by worker addresses or with the option "listener", and a first exchange. */
void connect_pair(void);

void *post_send(const void *buffer, size_t size);
void *post_recv(void *buffer, size_t size);
ucs_status_t finish(void *request);

/* Messages of all sizes in both directions, checked. */
void exchange(void);

/* From now on, this thread's calls of that number fail. */
void deny(int call, int error);
/* Sets a soft limit. */
void limit(int resource, unsigned long value);
unsigned count_descriptors(void);
/* Leaves so many descriptors, or with the option "memory" so many times 64 KiB. */
void ration(unsigned spare);

extern const client_case_t crowd_cases[], region_cases[], yama_cases[];
extern const client_case_t death_cases[], shortage_cases[], input_cases[], leaving_cases[];

#endif

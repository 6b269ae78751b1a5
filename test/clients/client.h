/*
 * What the MPI and OpenSHMEM programs share: checks that end the process, payloads that can be
 * told apart, and proof of which libraries a rank runs on. Any thread may call these.
 */
#ifndef TEST_CLIENTS_CLIENT_H
#define TEST_CLIENTS_CLIENT_H

#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

#define EXPECT_EQ(actual, expected)                                                                \
    client_expect_eq((int64_t)(actual), (int64_t)(expected), #actual, __FILE__, __LINE__)

/* The buffer holds the payload of this seed, and the byte after it is untouched. */
#define EXPECT_PAYLOAD(buffer, size, seed)                                                         \
    client_expect_payload(buffer, size, seed, __FILE__, __LINE__)

typedef struct {
    const char *name;
    void (*run)(void);
} client_case_t;

/* This process, the number of them, and its neighbours in a ring. */
extern int rank, ranks, left, right;

/* From nothing to several MiB, on both sides of likely protocol limits. */
extern const size_t client_sizes[12];
enum {
    CLIENT_MAX_SIZE = 4 * 1024 * 1024 + 24
};

/* Prints why this rank has failed, and ends its process. */
__attribute__((noreturn, format(printf, 1, 2))) void client_fail(const char *format, ...);

void client_join(int own_rank, int count);

/* Runs the cases up to the one with no name, with a barrier after each. */
void client_run(const client_case_t *cases, void (*barrier)(void));

/* Fails unless libucp is loaded and every UCX library lies below $EXPECT_UCP_DIR. */
void client_prove_libraries(int own_rank);

/* Each returns memory to free(): a payload, or room for one. */
void *client_payload(size_t size, unsigned seed);
void *client_blank(size_t size);

/* The same in place. Blanking covers size + 1 bytes. */
void client_fill(void *buffer, size_t size, unsigned seed);
void client_erase(void *buffer, size_t size);

void client_expect_eq(int64_t actual, int64_t expected, const char *what, const char *file,
                      int line);
void client_expect_payload(const void *buffer, size_t size, unsigned seed, const char *file,
                           int line);

#endif

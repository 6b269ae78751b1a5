/* What the fuzz targets share. One program holds them all, and FUZZ_TARGET names the one to run. */
#ifndef FUZZ_H
#define FUZZ_H

#include <ucs/debug/log_def.h>
#include <ucs/sys/compiler.h>

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : ucs_log_fatal_error("%s:%d: %s", __FILE__, __LINE__, #condition))

typedef struct {
    const uint8_t *bytes;
    size_t length;
} input_t;

typedef struct {
    const char *name;
    void (*run)(input_t input);
    void (*generate)(void); /* calls add_seed() */

    /* Optional. Each writes a new input, and returns its length. */
    size_t (*mutate)(uint8_t *bytes, size_t length, size_t max, unsigned seed);
    size_t (*cross)(input_t first, input_t second, uint8_t *bytes, size_t max, unsigned seed);
} target_t;

extern const target_t address_target, key_target, tcp_target, shm_target, rc_target, config_target;

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t length, size_t max);

void add_seed(const void *bytes, size_t length);

/* Takes up to so many bytes off the front. */
static inline input_t take(input_t *input, size_t length)
{
    input_t front = {input->bytes, ucs_min(length, input->length)};

    input->bytes += front.length;
    input->length -= front.length;
    return front;
}

/* Past the end, input reads as zeros. */
static inline uint64_t take_number(input_t *input, size_t size)
{
    input_t front = take(input, size);
    uint64_t number = 0;

    memcpy(&number, front.bytes, front.length);
    return number;
}

/* Input says which bits of a genuine blob to flip, so it need not guess the random ids in there. */
static inline void flip(void *blob, size_t length, input_t bits)
{
    for (size_t i = 0; i < ucs_min(length, bits.length); i++) {
        /* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): it cannot split a field */
        ((uint8_t *)blob)[i] ^= bits.bytes[i];
    }
}

/* ---- confine.c ---- */

/* At a fixed address, which input can therefore name. cma writes nowhere else. */
#define PEER_MEMORY      0x200000000000UL
#define PEER_MEMORY_SIZE (256 * 1024UL)

/* Unless it is NULL, this runs when cma reads: as a peer would that acts in the middle of a copy.
 */
extern void (*during_read)(void);

#endif

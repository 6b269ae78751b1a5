/*
 * The input of the tcp and shm targets: a byte that picks the variant, and then steps. A step is a
 * step_t and `length` bytes, which `filler` further bytes follow on the wire, so inputs stay small.
 */
#ifndef FUZZ_SCRIPT_H
#define FUZZ_SCRIPT_H

#include "user.h"

#define MAX_STEPS 100

/* The nth id that a table gives out. */
#define ID(n) (UCS_BIT(32) | (n))

typedef enum {
    STEP_MESSAGE, /* well framed; the argument is its kind */
    STEP_REPLAY,  /* the same, inside the replay message that is due next */
    STEP_RAW,   /* tcp: no frame; shm: the first word is the ring's header, less its sequence number
                 */
    STEP_POST,  /* the user's operation; the bytes are its layout and its argument */
    STEP_POKE,  /* tcp: the connection is cut; shm: overwrites a word of a channel's head */
    STEP_DIAL,  /* connects anew, with these bits flipped in its hello; later steps go there */
    STEP_HELLO, /* ucp's, with the peer's address, and these bits flipped in its head */
    STEP_HELP,  /* shm: the peer takes all further chunks of the next shared copy */
    STEP_COUNT
} step_kind_t;

/* Beside the kind. */
enum {
    STEP_KIND = 0x1f,
    STEP_OTHER = UCS_BIT(5), /* tcp: on the second lane; shm: pokes the user's channel */
    STEP_HURRY = UCS_BIT(6), /* the user makes no progress before the next step */
    STEP_DEAF = UCS_BIT(7)   /* or does, but what it sends is left unread */
};

typedef struct __attribute__((packed)) {
    uint8_t kind;
    uint8_t argument;
    uint8_t length;
    uint16_t filler; /* of STEP_POST: a quarter of the size */
} step_t;

/* What the user has under way before the first step. */
#define SMALL_SIZE 64
#define LARGE_SIZE 40000
#define HUGE_SIZE  200000

void script_generate(void);
size_t script_mutate(uint8_t *bytes, size_t length, size_t max, unsigned seed);
size_t script_cross(input_t first, input_t second, uint8_t *bytes, size_t max, unsigned seed);

#endif

/* Random numbers that a seed fixes on every machine. */
#ifndef TEST_CHAOS_DICE_H
#define TEST_CHAOS_DICE_H

#include <stdint.h>

void seed_dice(uint64_t seed);

/* Returns a number from 0 to sides - 1. */
unsigned roll(unsigned sides);

#endif

#include "dice.h"

static uint64_t dice;

void seed_dice(uint64_t seed)
{
    dice = seed * 0xd1342543de82ef95;
}

/* SplitMix64. */
unsigned roll(unsigned sides)
{
    uint64_t mix = dice += 0x9e3779b97f4a7c15;
    mix = (mix ^ mix >> 30) * 0xbf58476d1ce4e5b9;
    mix = (mix ^ mix >> 27) * 0x94d049bb133111eb;
    return (mix ^ mix >> 31) % sides;
}

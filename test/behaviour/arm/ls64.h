/* Lends a process the LS64 extension, which qemu-user lacks. One thread may use ST64B. */
#ifndef TEST_ARM_LS64_H
#define TEST_ARM_LS64_H

#include <stddef.h>
#include <stdint.h>

#define LS64_BLOCK      64
#define LS64_MAX_BLOCKS 8

/* The stores since the test last set `count` to 0. Those beyond the arrays are only counted. */
typedef struct {
    size_t count;
    uintptr_t addresses[LS64_MAX_BLOCKS];
    uint8_t bytes[LS64_MAX_BLOCKS * LS64_BLOCK];
} ls64_trace_t;

extern ls64_trace_t ls64_trace;

/* Until this call, getauxval() denies LS64 and an ST64B ends the process. */
void ls64_enable(void);

#endif

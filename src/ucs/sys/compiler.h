/* Attributes and arithmetic for our own code. Each macro evaluates its arguments once. */
#pragma once

#include <ucs/sys/compiler_def.h>

#include <stdbool.h>

#define UCS_COLD   __attribute__((noinline, cold))
#define UCS_INLINE static inline __attribute__((always_inline))

/* The same on every architecture, because layouts in shared memory are built on it. */
#define UCS_CACHE_LINE 64

#define ucs_array_size(array) ucs_static_array_size(array)

#define ucs_min(a, b)                                                                              \
    ({                                                                                             \
        __typeof__(a) min_a_ = (a);                                                                \
        __typeof__(b) min_b_ = (b);                                                                \
        min_a_ < min_b_ ? min_a_ : min_b_;                                                         \
    })

#define ucs_max(a, b)                                                                              \
    ({                                                                                             \
        __typeof__(a) max_a_ = (a);                                                                \
        __typeof__(b) max_b_ = (b);                                                                \
        max_a_ > max_b_ ? max_a_ : max_b_;                                                         \
    })

/* Sets the variable `bit` to the index of each bit of `mask` in turn, lowest first. */
#define ucs_for_each_bit(bit, mask)                                                                \
    for (uint64_t bit##_rest_ = (mask);                                                            \
         bit##_rest_ != 0 && ((bit) = __builtin_ctzll(bit##_rest_), 1);                            \
         bit##_rest_ &= bit##_rest_ - 1)

/* The alignment is a power of two. */
UCS_INLINE size_t ucs_align_down(size_t value, size_t alignment)
{
    return value & ~(alignment - 1);
}

UCS_INLINE size_t ucs_align_up(size_t value, size_t alignment)
{
    return ucs_align_down(value + alignment - 1, alignment);
}

UCS_INLINE bool ucs_is_pow2(size_t value)
{
    return value != 0 && (value & (value - 1)) == 0;
}

/* The least power of two that is not below `value`, which is at most 2^63. */
UCS_INLINE size_t ucs_roundup_pow2(size_t value)
{
    return value <= 1 ? 1 : (size_t)2 << (63 - __builtin_clzll(value - 1));
}

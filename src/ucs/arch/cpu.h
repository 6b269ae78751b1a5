/*
 * All that differs between x86-64 and AArch64: ordering against devices, and copies.
 * Ordering between CPUs is not here; use the __atomic builtins.
 *
 * Posting to a NIC reads:      fill the descriptor
 *                              ucs_fence_to_device();   store the doorbell record
 *                              ucs_fence_wc_start();    ucs_copy_to_device_64(...)
 *                              ucs_fence_wc_flush();
 * and polling it:              see that an entry is valid
 *                              ucs_fence_from_device(); read the rest of the entry, and the data
 */
#pragma once

#include <ucs/sys/compiler.h>

#include <stdbool.h>
#include <string.h>
#include <sys/auxv.h>

BEGIN_C_DECLS

// NOLINTBEGIN(bugprone-macro-parentheses): an asm template is a bare string
#if defined(__x86_64__)
#define UCS_ARCH_INSN(x86_64, aarch64) __asm__ __volatile__(x86_64 ::: "memory")
#elif defined(__aarch64__)
#define UCS_ARCH_INSN(x86_64, aarch64) __asm__ __volatile__(aarch64 ::: "memory")
#else
#error "only x86-64 and AArch64 are supported"
#endif
// NOLINTEND(bugprone-macro-parentheses)

/* A device sees earlier stores to ordinary memory before later ones, to memory or a register. */
UCS_INLINE void ucs_fence_to_device(void)
{
    UCS_ARCH_INSN("", "dmb oshst");
}

/*
 * Loads that found what a device wrote come before later loads and stores of ordinary memory.
 * x86-64 keeps that order in write-back memory by itself, so rdma-core's lfence is left out.
 */
UCS_INLINE void ucs_fence_from_device(void)
{
    UCS_ARCH_INSN("", "dmb oshld");
}

/* Earlier stores to ordinary memory come before later write-combined ones, which may overtake. */
UCS_INLINE void ucs_fence_wc_start(void)
{
    UCS_ARCH_INSN("sfence", "dsb st");
}

/* Write-combined stores leave the CPU now, ahead of any later store. */
UCS_INLINE void ucs_fence_wc_flush(void)
{
    UCS_ARCH_INSN("sfence", "dsb st");
}

/* For the body of a spin loop. */
UCS_INLINE void ucs_cpu_relax(void)
{
    UCS_ARCH_INSN("pause", "yield");
}

/* Prefetches a line for writing. On plain x86-64 the builtin would prefetch only for reading. */
UCS_INLINE void ucs_prefetch_for_write(const void *address)
{
#if defined(__x86_64__)
    __asm__ __volatile__("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}

enum {
    UCS_CPU_AVX = UCS_BIT(0),
    UCS_CPU_LS64 = UCS_BIT(1) /* has ST64B */
};

/* Returns the UCS_CPU_* features that both the CPU and the kernel support. */
UCS_INLINE unsigned ucs_cpu_features(void)
{
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx") ? UCS_CPU_AVX : 0;
#else
    /* AT_HWCAP3 and HWCAP3_LS64, which older headers lack. An older kernel gives 0. */
    const unsigned long hwcap3 = 29, ls64 = UCS_BIT(3);

    return getauxval(hwcap3) & ls64 ? UCS_CPU_LS64 : 0;
#endif
}

/* The values of UCX_CPU_TUNING. Only uct/shm/shm_tuning.c acts on them. */
typedef enum {
    UCS_CPU_TUNING_AUTO,
    UCS_CPU_TUNING_GENERIC,
    UCS_CPU_TUNING_ZEN3, /* AMD up to Zen 3 */
    UCS_CPU_TUNING_ZEN4  /* AMD from Zen 4 on */
} ucs_cpu_tuning_t;

/* Covers `length` bytes, from `width` to twice that, with two moves that may overlap. */
UCS_INLINE void ucs_copy_ends(void *dst, const void *src, size_t length, size_t width)
{
    memcpy(dst, src, width);
    memcpy((char *)dst + length - width, (const char *)src + length - width, width);
}

#define UCS_COPY_SMALL_MAX 64

/*
 * memcpy, inline for up to UCS_COPY_SMALL_MAX bytes. With a length of 0 the pointers may be NULL.
 */
UCS_INLINE void ucs_copy_small(void *dst, const void *src, size_t length)
{
    /* Hides the sizes of the objects, or gcc warns of the branches that they never take. */
#ifndef __clang__
    __asm__("" : "+r"(dst), "+r"(src));
#endif
    if (length <= 16) {
        if (length >= 8) {
            ucs_copy_ends(dst, src, length, 8);
        } else if (length >= 4) {
            ucs_copy_ends(dst, src, length, 4);
        } else if (length != 0) {
            ucs_copy_ends(dst, src, length, 1);
            ((char *)dst)[length / 2] = ((const char *)src)[length / 2];
        }
    } else if (length <= 32) {
        ucs_copy_ends(dst, src, length, 16);
    } else if (length <= UCS_COPY_SMALL_MAX) {
        ucs_copy_ends(dst, src, length, 32);
    } else {
        memcpy(dst, src, length);
    }
}

/* glibc's memcpy uses vector moves up to this length, and REP MOVSB beyond it. */
#define UCS_COPY_VECTOR_PIECE 2048

UCS_INLINE void ucs_copy_by_vectors(void *dst, const void *src, size_t length)
{
    for (size_t done = 0; done < length; done += UCS_COPY_VECTOR_PIECE) {
        size_t piece = ucs_min(length - done, (size_t)UCS_COPY_VECTOR_PIECE);
        __asm__("" : "+r"(piece)); /* or the compiler writes a REP MOVSB of its own */
        memcpy((char *)dst + done, (const char *)src + done, piece);
    }
}

/*
 * memcpy for a cache line or more, which writes whole lines with non-temporal stores. Like any
 * other store, the copy is ordered before later ones. A partial line at the start is written last.
 */
UCS_INLINE void ucs_copy_streaming(void *dst, const void *src, size_t length)
{
#if defined(__x86_64__)
    typedef char ucs_xmm_t __attribute__((vector_size(16), aligned(1), may_alias));
    size_t start = -(uintptr_t)dst % UCS_CACHE_LINE;
    size_t end = length - (length - start) % UCS_CACHE_LINE;

    ucs_copy_small((char *)dst + end, (const char *)src + end, length - end);
    for (size_t at = start; at < end; at += UCS_CACHE_LINE) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            __asm__ __volatile__("movntdq %1, %0"
                                 : "=m"(((ucs_xmm_t *)((char *)dst + at))[i])
                                 : "x"(((const ucs_xmm_t *)((const char *)src + at))[i]));
        }
    }
    ucs_fence_wc_flush();
    ucs_copy_small(dst, src, start);
#else
    memcpy(dst, src, length);
#endif
}

/*
 * Writes one 64-byte block to write-combined device memory, aligned to 64: each byte once, in
 * rising order, by plain wide stores. memcpy promises none of that, and nor does the compiler.
 * With use_st64b, which needs UCS_CPU_LS64, it is a single store. That is no barrier either.
 */
UCS_INLINE void ucs_copy_to_device_64(void *dst, const void *src, bool use_st64b)
{
#if defined(__x86_64__)
    typedef char ucs_xmm_t __attribute__((vector_size(16), aligned(1), may_alias));

    if (ucs_likely(ucs_cpu_features() & UCS_CPU_AVX)) {
        /* The caller is SSE code, which runs slowly until the upper halves are cleared. */
        __asm__ __volatile__("vmovdqu (%1), %%ymm0; vmovdqu 32(%1), %%ymm1;"
                             "vmovdqa %%ymm0, (%0); vmovdqa %%ymm1, 32(%0); vzeroupper"
                             :
                             : "r"(dst), "r"(src)
                             : "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6",
                               "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14",
                               "xmm15");
        return;
    }
    for (int i = 0; i < 4; i++) {
        __asm__ __volatile__("movdqa %1, (%0)"
                             :
                             : "r"((ucs_xmm_t *)dst + i), "x"(((const ucs_xmm_t *)src)[i])
                             : "memory");
    }
#else
    if (use_st64b) {
        /* "st64b x8, [x16]" stores x8 to x15. gas knows it by name only from Armv8.6 on. */
        __asm__ __volatile__("ldp x8, x9, [%1]; ldp x10, x11, [%1, 16];"
                             "ldp x12, x13, [%1, 32]; ldp x14, x15, [%1, 48];"
                             "mov x16, %0; .inst 0xf83f9000 + (16 << 5) + 8"
                             :
                             : "r"(dst), "r"(src)
                             : "memory", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15",
                               "x16");
        return;
    }

    uint64_t w[8];
    memcpy(w, src, sizeof(w));
    __asm__ __volatile__("stp %1, %2, [%0]; stp %3, %4, [%0, 16];"
                         "stp %5, %6, [%0, 32]; stp %7, %8, [%0, 48]"
                         :
                         : "r"(dst), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(w[4]),
                           "r"(w[5]), "r"(w[6]), "r"(w[7])
                         : "memory");
#endif
}

END_C_DECLS

/* Compiler attributes and small macros that the installed headers are written with. */
#ifndef UCS_SYS_COMPILER_DEF_H
#define UCS_SYS_COMPILER_DEF_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS   }
#else
#define BEGIN_C_DECLS
#define END_C_DECLS
#endif

#define UCS_F_ALWAYS_INLINE         inline __attribute__((always_inline))
#define UCS_F_NOINLINE              __attribute__((noinline))
#define UCS_F_NORETURN              __attribute__((noreturn))
#define UCS_F_MAYBE_UNUSED          __attribute__((unused))
#define UCS_F_CTOR                  __attribute__((constructor))
#define UCS_F_DTOR                  __attribute__((destructor))
#define UCS_F_PRINTF(format_, args) __attribute__((format(printf, format_, args)))
#define UCS_S_PACKED                __attribute__((packed))
#define UCS_S_MAY_ALIAS             __attribute__((may_alias))
#define UCS_V_UNUSED                __attribute__((unused))
#define UCS_V_ALIGNED(bytes)        __attribute__((aligned(bytes)))

#define ucs_likely(condition)   __builtin_expect(!!(condition), 1)
#define ucs_unlikely(condition) __builtin_expect(!!(condition), 0)

/* Keeps the compiler, though not the CPU, from moving memory accesses across this point. */
#define ucs_compiler_fence() __asm__ __volatile__("" ::: "memory")

/* A statement that compiles only if the constant condition holds. */
#define UCS_STATIC_ASSERT(condition) ((void)sizeof(char[(condition) ? 1 : -1]))

#define UCS_BIT(index) (1ul << (index))

/* The lowest `count` bits, for a count from 0 to 64. */
#define UCS_MASK(count) ((count) < 64 ? UCS_BIT((count) % 64) - 1 : ~0ul)

#define UCS_PTR_BYTE_OFFSET(base, bytes) ((void *)((uintptr_t)(base) + (uintptr_t)(bytes)))
#define UCS_PTR_BYTE_DIFF(from, to)      ((ptrdiff_t)((uintptr_t)(to) - (uintptr_t)(from)))

#define ucs_typeof(x)                __typeof__(x)
#define ucs_offsetof(type, member)   offsetof(type, member)
#define ucs_static_array_size(array) (sizeof(array) / sizeof(*(array)))

/* The object of `type` whose `member` lies at `pointer`. */
#define ucs_container_of(pointer, type, member)                                                    \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* The same, for the common case of a base struct that is embedded under the name `super`. */
#define ucs_derived_of(pointer, type) ucs_container_of(pointer, type, super)

#endif

/* See ls64.h. It shows what is stored and where, but not atomicity, order or memory types. */
#include "ls64.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/auxv.h>
#include <ucontext.h>

enum {
    AUXV_HWCAP3 = 29,
    HWCAP3_BIT_LS64 = 1 << 3,
    WORDS = LS64_BLOCK / sizeof(uint64_t)
};

ls64_trace_t ls64_trace;
static bool is_enabled;

/* Stands in for libc's. While LS64 is denied, its neighbours are set, to catch a wrong mask. */
unsigned long getauxval(unsigned long type)
{
    if (type == AUXV_HWCAP3) {
        return is_enabled ? HWCAP3_BIT_LS64 : ~(unsigned long)HWCAP3_BIT_LS64;
    }
    return ((__typeof__(&getauxval))dlsym(RTLD_NEXT, "getauxval"))(type);
}

/* Returns false for another instruction, or for operands that a CPU would refuse. */
static bool emulate(uint32_t instruction, const unsigned long long *x)
{
    const unsigned first = instruction & 31, base = instruction >> 5 & 31;

    if ((instruction & ~0x3ffU) != 0xf83f9000 || first % 2 != 0 || first > 22 || base == 31 ||
        x[base] % LS64_BLOCK != 0) {
        return false;
    }

    /* The model watches the first word, so that comes last. */
    for (int i = WORDS - 1; i >= 0; i--) {
        __atomic_store_n((uint64_t *)x[base] + i, x[first + i], __ATOMIC_RELEASE);
    }
    if (ls64_trace.count < LS64_MAX_BLOCKS) {
        ls64_trace.addresses[ls64_trace.count] = x[base];
        memcpy(&ls64_trace.bytes[ls64_trace.count * LS64_BLOCK], &x[first], LS64_BLOCK);
    }
    ls64_trace.count++;
    return true;
}

static void on_illegal_instruction(int number, siginfo_t *info, void *context)
{
#if defined(__aarch64__)
    mcontext_t *cpu = &((ucontext_t *)context)->uc_mcontext;

    if (emulate(*(const uint32_t *)cpu->pc, cpu->regs)) {
        cpu->pc += sizeof(uint32_t);
        return;
    }
#else
    (void)emulate; /* the linters read this file on any host */
#endif
    signal(SIGILL, SIG_DFL); /* the instruction runs again, and ends the process */
}

void ls64_enable(void)
{
    const struct sigaction action = {.sa_sigaction = on_illegal_instruction,
                                     .sa_flags = SA_SIGINFO};

    is_enabled = sigaction(SIGILL, &action, NULL) == 0;
}

/*
 * Puts, gets and atomics as loads and stores, for memory that this process has mapped. A remote
 * key is what must be added to a remote address to get the local one.
 */
#ifndef UCT_DIRECT_H
#define UCT_DIRECT_H

#include <uct/base/iface.h>

/* Adds the operations to an initialised interface, and advertises them. */
void uct_direct_enable(uct_base_iface_t *iface);

#define UCT_DIRECT_ATOMIC(word, op, value, compare)                                                \
    switch (op) {                                                                                  \
    case UCT_ATOMIC_OP_ADD:                                                                        \
        return __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST);                                  \
    case UCT_ATOMIC_OP_AND:                                                                        \
        return __atomic_fetch_and(word, value, __ATOMIC_SEQ_CST);                                  \
    case UCT_ATOMIC_OP_OR:                                                                         \
        return __atomic_fetch_or(word, value, __ATOMIC_SEQ_CST);                                   \
    case UCT_ATOMIC_OP_XOR:                                                                        \
        return __atomic_fetch_xor(word, value, __ATOMIC_SEQ_CST);                                  \
    case UCT_ATOMIC_OP_SWAP:                                                                       \
        return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST);                                 \
    default:                                                                                       \
        __atomic_compare_exchange_n(word, &(compare), value, false, __ATOMIC_SEQ_CST,              \
                                    __ATOMIC_SEQ_CST);                                             \
        return compare;                                                                            \
    }

/* Updates an aligned word of 4 or 8 bytes with the CPU's atomics, and returns its old value. */
UCS_INLINE uint64_t uct_direct_atomic(void *word, size_t size, uct_atomic_op_t op, uint64_t value,
                                      uint64_t compare)
{
    if (size == sizeof(uint32_t)) {
        uint32_t compare32 = compare;
        UCT_DIRECT_ATOMIC((uint32_t *)word, op, value, compare32)
    }
    UCT_DIRECT_ATOMIC((uint64_t *)word, op, value, compare)
}

#endif

/*
 * The arithmetic of atomics, on words of 4 or 8 bytes in host order.
 *
 * As on an adapter that reports IBV_ATOMIC_HCA, an update is a load and then a store: it is atomic
 * towards the adapter's other atomics, and not towards the CPUs'.
 */
#include "engine.h"

static uint64_t new_value(uint8_t opcode, const struct model_atomic *operands, uint64_t old)
{
    const uint64_t operand = operands->swap_or_add;

    if (!model_is_compare_swap(opcode)) {
        /* Add without the top bit of each field, which stops the carry, and then put it in. */
        const uint64_t tops = operands->boundaries;
        return ((old & ~tops) + (operand & ~tops)) ^ ((old ^ operand) & tops);
    }
    if ((old ^ operands->compare) & operands->compare_mask) {
        return old;
    }
    return (old & ~operands->swap_mask) | (operand & operands->swap_mask);
}

/* The old value goes to `result`: 8 bytes in host order, but 4 bytes big-endian. */
void model_atomic_execute(const struct model_packet *request, void *target, uint8_t *result)
{
    if (request->length == sizeof(uint64_t)) {
        const uint64_t old = __atomic_load_n((uint64_t *)target, __ATOMIC_ACQUIRE);
        const uint64_t value = new_value(request->opcode, &request->atomic, old);
        if (value != old) {
            __atomic_store_n((uint64_t *)target, value, __ATOMIC_RELEASE);
        }
        memcpy(result, &old, sizeof(old));
    } else {
        const uint32_t old = __atomic_load_n((uint32_t *)target, __ATOMIC_ACQUIRE);
        const uint32_t value = new_value(request->opcode, &request->atomic, old);
        if (value != old) {
            __atomic_store_n((uint32_t *)target, value, __ATOMIC_RELEASE);
        }
        memcpy(result, &(uint32_t){htobe32(old)}, sizeof(old));
    }
}

/*
 * The arithmetic of atomics, on words of 4 or 8 bytes in host order.
 *
 * With IBV_ATOMIC_HCA an update is a load and then a store: it is atomic towards the adapter's
 * other atomics, and not towards the CPUs'. With IBV_ATOMIC_GLOB it is atomic towards both.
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

static uint64_t load(const void *target, bool is_wide)
{
    return is_wide ? __atomic_load_n((const uint64_t *)target, __ATOMIC_ACQUIRE)
                   : __atomic_load_n((const uint32_t *)target, __ATOMIC_ACQUIRE);
}

/* Returns false if a CPU has changed the word since the load, and the adapter is one that notices.
 */
static bool store(void *target, bool is_wide, bool is_global, uint64_t old, uint64_t value)
{
    if (is_global) {
        return is_wide ? __sync_bool_compare_and_swap((uint64_t *)target, old, value)
                       : __sync_bool_compare_and_swap((uint32_t *)target, old, value);
    }
    if (is_wide) {
        __atomic_store_n((uint64_t *)target, value, __ATOMIC_RELEASE);
    } else {
        __atomic_store_n((uint32_t *)target, value, __ATOMIC_RELEASE);
    }
    return true;
}

/* The old value goes to `result`: 8 bytes in host order, but 4 bytes big-endian. */
void model_atomic_execute(const struct model_packet *request, void *target, uint8_t *result,
                          bool is_global)
{
    const bool is_wide = request->length == sizeof(uint64_t);
    uint64_t old, value;

    do {
        old = load(target, is_wide);
        value = new_value(request->opcode, &request->atomic, old) & (is_wide ? ~0ull : ~0u);
    } while (value != old && !store(target, is_wide, is_global, old, value));

    if (is_wide) {
        memcpy(result, &old, sizeof(old));
    } else {
        memcpy(result, &(uint32_t){htobe32(old)}, sizeof(uint32_t));
    }
}

#include <ucs/datastruct/idtable.h>

#include <stdbool.h>
#include <stdlib.h>

static bool ucs_idtable_grow(ucs_idtable_t *table)
{
    uint32_t capacity = table->capacity == 0 ? 16 : 2 * table->capacity;
    ucs_idtable_slot_t *slots =
        capacity == 0 ? NULL : reallocarray(table->slots, capacity, sizeof(*slots));
    if (slots == NULL) {
        return false;
    }

    for (uint32_t i = table->capacity; i < capacity; i++) {
        slots[i] = (ucs_idtable_slot_t){.generation = 1, .next_free = i + 1};
    }
    table->slots = slots;
    table->capacity = capacity;
    return true;
}

uint64_t ucs_idtable_add(ucs_idtable_t *table, void *object)
{
    uint32_t index = table->first_free;
    if (index == table->capacity && !ucs_idtable_grow(table)) {
        return 0;
    }

    ucs_idtable_slot_t *slot = &table->slots[index];
    table->first_free = slot->next_free;
    slot->object = object;
    return (uint64_t)slot->generation << 32 | index;
}

void ucs_idtable_remove(ucs_idtable_t *table, uint64_t id)
{
    ucs_idtable_slot_t *slot = &table->slots[(uint32_t)id];

    slot->object = NULL;
    slot->generation = slot->generation == UINT32_MAX ? 1 : slot->generation + 1;
    slot->next_free = table->first_free;
    table->first_free = (uint32_t)id;
}

void ucs_idtable_cleanup(ucs_idtable_t *table)
{
    free(table->slots);
    *table = (ucs_idtable_t){0};
}

/*
 * Gives ids to the objects that peers refer to. An id is a slot's index and its generation, so a
 * stale or made-up id finds nothing. No id is 0. The caller serialises access. A zeroed table is
 * empty.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    void *object;
    uint32_t generation;
    uint32_t next_free;
} ucs_idtable_slot_t;

typedef struct {
    ucs_idtable_slot_t *slots;
    uint32_t capacity;
    uint32_t first_free; /* equal to capacity when the table is full */
} ucs_idtable_t;

/* Returns 0 when memory has run out. */
uint64_t ucs_idtable_add(ucs_idtable_t *table, void *object);
void ucs_idtable_remove(ucs_idtable_t *table, uint64_t id);
void ucs_idtable_cleanup(ucs_idtable_t *table);

static inline void *ucs_idtable_find(const ucs_idtable_t *table, uint64_t id)
{
    uint32_t index = (uint32_t)id;
    if (index >= table->capacity || table->slots[index].generation != id >> 32) {
        return NULL;
    }
    return table->slots[index].object;
}

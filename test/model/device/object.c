/* The process's table of objects: gives each an id, and finds it again by id or by kind. */
#include "fabric.h"

#define NUM_BUCKETS 4096
#define FIRST_ID    0x100 /* keeps clear of the special QPs and the invalid key */

static LIST_HEAD(, model_object) buckets[NUM_BUCKETS], kinds[MODEL_CONTEXT + 1];
static uint32_t num_made;

static struct model_object *find(uint32_t id)
{
    struct model_object *object = LIST_FIRST(&buckets[id % NUM_BUCKETS]);

    while (object != NULL && object->id != id) {
        object = LIST_NEXT(object, in_bucket);
    }
    return object;
}

/* Ids differ between processes and are slow to come back, so a foreign or stale one is caught. */
static uint32_t unused_id(void)
{
    uint32_t id;

    do {
        id = FIRST_ID + (model_fabric_node() * 0x10301u + num_made++) % (MODEL_24_BITS - FIRST_ID);
    } while (find(id) != NULL);
    return id;
}

/* Returns a zeroed object, or NULL. */
void *model_object_new(struct model_context *context, enum model_kind kind, size_t size)
{
    struct model_object *object = calloc(1, size);

    if (object == NULL) {
        return NULL;
    }

    object->kind = kind;
    object->id = unused_id();
    object->context = context;
    LIST_INSERT_HEAD(&buckets[object->id % NUM_BUCKETS], object, in_bucket);
    LIST_INSERT_HEAD(&kinds[kind], object, in_kind);
    return object;
}

void model_object_free(struct model_object *object)
{
    LIST_REMOVE(object, in_bucket);
    LIST_REMOVE(object, in_kind);
    free(object);
}

void *model_object_find(enum model_kind kind, uint32_t id)
{
    struct model_object *object = find(id);

    return object != NULL && object->kind == kind ? object : NULL;
}

void *model_object_owned(const struct model_context *context, enum model_kind kind, uint32_t id)
{
    struct model_object *object = model_object_find(kind, id);

    return object != NULL && object->context == context ? object : NULL;
}

struct model_object *model_object_first(enum model_kind kind)
{
    return LIST_FIRST(&kinds[kind]);
}

/* After a fork: the objects are the parent's. */
void model_objects_forget(void)
{
    if (num_made != 0) {
        memset(buckets, 0, sizeof(buckets));
        memset(kinds, 0, sizeof(kinds));
    }
}

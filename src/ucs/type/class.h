/* The functions that UCX's class macros call, for libraries that were compiled with them. */
#ifndef UCS_TYPE_CLASS_H
#define UCS_TYPE_CLASS_H

#include <ucs/type/status.h>

BEGIN_C_DECLS

typedef ucs_status_t (*ucs_class_init_func_t)(void *self, ...);
typedef void (*ucs_class_cleanup_func_t)(void *self);

typedef struct ucs_class {
    const char *name;
    size_t size;
    struct ucs_class *superclass;
    ucs_class_init_func_t init;
    ucs_class_cleanup_func_t cleanup;
} ucs_class_t;

/* The root of every hierarchy. */
extern ucs_class_t void_class;

/* Uninitialised memory for an object, or NULL. */
void *ucs_class_malloc(ucs_class_t *cls);
void ucs_class_free(void *obj);

/* Destructs the `limit` classes nearest the root (all if negative), the root last. */
void ucs_class_call_cleanup_chain(ucs_class_t *cls, void *obj, int limit);

/* Logs an error unless a constructor gave either an object or a failure. */
void ucs_class_check_new_func_result(ucs_status_t status, void *obj);

END_C_DECLS

#endif

/* The spin locks that outside libraries embed. Taking and releasing one is compiled into them. */
#ifndef UCS_TYPE_SPINLOCK_H
#define UCS_TYPE_SPINLOCK_H

#include <ucs/type/status.h>

#include <pthread.h>

BEGIN_C_DECLS

typedef struct ucs_spinlock {
    volatile int lock; /* a pthread_spinlock_t, which plain C99 does not declare */
} ucs_spinlock_t;

typedef struct ucs_recursive_spinlock {
    ucs_spinlock_t super;
    int count; /* times that the owner has taken it */
    pthread_t owner;
} ucs_recursive_spinlock_t;

/* Ends the life of a lock that nobody holds. */
void ucs_spinlock_destroy(ucs_spinlock_t *lock);

/* Warns if the lock is held. */
void ucs_recursive_spinlock_destroy(ucs_recursive_spinlock_t *lock);

END_C_DECLS

#endif

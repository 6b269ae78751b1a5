/*
 * The Makefile puts this ahead of ucp's sources. Requests and descriptors then come from
 * malloc, where ASan sees one that is used after its release, released twice, or never.
 */
#ifndef FUZZ_POOL_H
#define FUZZ_POOL_H

#include <ucs/datastruct/pool.h>

#include <stdlib.h>

#define ucs_pool_get(pool)         malloc((pool)->object_size)
#define ucs_pool_put(pool, object) free(object)

#endif

/*
 * The calls that rc_mlx5 needs from libmlx5, which it loads at run time. libmlx5 works only with
 * the libibverbs of its own release, and a program may bring its own libibverbs, as conda's MPIs
 * do. If the module were linked to libmlx5, it would then get the system's copy, and fail to load.
 */
#pragma once

#include <infiniband/mlx5dv.h>

/*
 * Called under the lock of the device list before each listing, since an earlier attempt may have
 * failed for lack of resources. Without libmlx5, no device counts as supported.
 */
void uct_mlx5_library_load(void);

bool uct_mlx5_library_supports(struct ibv_device *device);

/* mlx5dv_init_obj(), for an object of a supported device. */
int uct_mlx5_library_init_obj(struct mlx5dv_obj *object, uint64_t type);

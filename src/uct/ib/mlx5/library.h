/*
 * The calls that rc_mlx5 needs of libmlx5, which it loads at run time. libmlx5 works only with the
 * libibverbs of its own release, and a program may bring its own libibverbs, as conda's MPIs do.
 * Linked in the usual way, the module would then get the system's libmlx5, and fail to load.
 */
#ifndef UCT_MLX5_LIBRARY_H
#define UCT_MLX5_LIBRARY_H

#include <infiniband/mlx5dv.h>

/* Under the lock of the device list, before each listing, since a shortage may pass. Without
 * libmlx5, no device counts as an mlx5 one. */
void uct_mlx5_library_load(void);

bool uct_mlx5_library_supports(struct ibv_device *device);

/* mlx5dv_init_obj(), for a device that it drives. */
int uct_mlx5_library_init_obj(struct mlx5dv_obj *object, uint64_t type);

#endif

/* The one thing that the RDMA module exports. */
#include <uct/ib/base/md.h>

extern const uct_transport_t uct_mlx5_transport;
extern const uct_transport_t uct_verbs_transport;

struct uct_component uct_ib_component = {
    .magic = UCT_COMPONENT_MAGIC,
    .name = "ib",
    .md_settings = &ucs_regcache_settings_table,
    .transports = (const uct_transport_t *const[]){&uct_mlx5_transport, &uct_verbs_transport, NULL},
    .list_mds = uct_ib_md_list,
    .md_open = uct_ib_md_open,
    .rkey_unpack = uct_ib_rkey_unpack,
};

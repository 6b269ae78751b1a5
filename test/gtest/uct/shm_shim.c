/* See shm_shim.h. */
#include "shm_shim.h"

#include <uct/shm/shm.h>

test_shm_shape_t test_shm_shape(uct_ep_h tl_ep)
{
    const uct_shm_ep_t *ep = (uct_shm_ep_t *)tl_ep;

    return (test_shm_shape_t){ep->tx->laps.home_bytes, ep->super.tx.gap, ep->super.tx.is_far};
}

uct_shm_tuning_t *test_shm_tuning(uct_iface_h iface)
{
    return &((uct_shm_iface_t *)iface)->tuning;
}

int test_shm_socket(uct_iface_h iface)
{
    return ((uct_shm_iface_t *)iface)->socket;
}

uint64_t *test_shm_first_record(uct_ep_h ep)
{
    return uct_ring_header(&((uct_ring_ep_t *)ep)->tx, 0);
}

uint32_t *test_shm_ring_size(uct_ep_h ep)
{
    return &((uct_shm_ep_t *)ep)->control->hello.ring_size;
}

void test_shm_link_offer_to_itself(uct_ep_h ep)
{
    const uct_shm_tx_t *tx = ((uct_shm_ep_t *)ep)->tx;

    tx->inbox->slots[tx->slot].next = tx->slot + 1;
}

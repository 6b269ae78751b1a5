/*
 * The calls of UCT v2 that Laneway has. As in UCX, this header is not installed. The layouts are
 * those of UCX 1.22.0; later versions differ.
 */
#ifndef UCT_V2_H
#define UCT_V2_H

#include <uct/api/uct.h>

BEGIN_C_DECLS

enum uct_iface_attr_field {
    UCT_IFACE_ATTR_FIELD_MAX_PUT_SGL_ZCOPY_COUNT = UCS_BIT(0),
    UCT_IFACE_ATTR_FIELD_CAP_FLAGS = UCS_BIT(1),
    UCT_IFACE_ATTR_FIELD_TX_TOKEN_LENGTH = UCS_BIT(2),
    UCT_IFACE_ATTR_FIELD_RX_TOKEN_LENGTH = UCS_BIT(3),
    UCT_IFACE_ATTR_FIELD_TX_TOKEN = UCS_BIT(4),
    UCT_IFACE_ATTR_FIELD_RX_TOKEN = UCS_BIT(5)
};

#define UCT_IFACE_FLAG_V2_PUT_SGL_ZCOPY UCS_BIT(0)
#define UCT_IFACE_FLAG_V2_QUERY_TOKEN   UCS_BIT(1) /* never set here */

typedef struct {
    uint64_t field_mask;            /* the caller's choice of uct_iface_attr_field */
    size_t max_put_sgl_zcopy_count; /* 0 without the capability */
    struct {
        uint64_t flags; /* UCT_IFACE_FLAG_V2_* */
    } cap;

    /* No transport has tokens: the lengths are 0, and the buffers are left alone. */
    size_t tx_token_length;
    size_t rx_token_length;
    const void *tx_token;
    void *rx_token;
} uct_iface_attr_v2_t;

/* Writes only the fields that the mask names. One token without the other is invalid. */
ucs_status_t uct_iface_query_v2(uct_iface_h iface, uct_iface_attr_v2_t *iface_attr);

/*
 * Posts `count` puts, each with its own destination, or none of them. The arrays are free again on
 * return, and the buffers when `comp` ends: once, with an error if any of the puts has failed.
 * An empty element needs no handle or key, and a list of nothing else gives UCS_OK.
 *
 * UCS_ERR_UNSUPPORTED means that the transport lacks this, or that counts or strides is not NULL.
 */
ucs_status_t uct_ep_put_sgl_zcopy(uct_ep_h ep, void *const *buffers, const size_t *lengths,
                                  uct_mem_h const *memhs, const uint64_t *remote_addrs,
                                  uct_rkey_t const *rkeys, const size_t *counts,
                                  const size_t *strides, size_t count, uct_completion_t *comp);

END_C_DECLS

#endif

/* The settings of every RC transport. Each transport's own struct and table start with these. */
#pragma once

#include <uct/ib/device/port.h>

#include <ucs/config/settings.h>
#include <ucs/time/time.h>

typedef struct {
    uct_ib_port_settings_t port;
    size_t seg_size;
    unsigned tx_queue_len;
    unsigned tx_cq_len;
    unsigned tx_cq_moderation;
    int tx_max_bufs;
    unsigned rx_queue_len;
    unsigned rx_max_poll;
    unsigned max_rd_atomic;
    double timeout;
    unsigned retry_count;
    double rnr_timeout;
    unsigned rnr_retry_count;
    double connect_timeout;
    double linger;
} uct_rc_settings_t;

extern const char *const uct_rc_mtu_names[];

#define UCT_RC_SETTING(name, member, type, value, doc)                                             \
    {                                                                                              \
        name, value, doc, UCS_SETTING_##type, offsetof(uct_rc_settings_t, member), NULL            \
    }

/* clang-format off */
#define UCT_RC_SETTINGS                                                                            \
    UCT_RC_SETTING("GID_INDEX", port.gid_index, UINT_AUTO, "auto",                                 \
        "The port's GID to use. On RoCE, auto takes the best for each peer."),                     \
    UCT_RC_SETTING("PKEY", port.pkey, UINT_AUTO, "auto",                                           \
        "The partition to use. auto takes the port's first with full membership."),                \
    UCT_RC_SETTING("SL", port.sl, UINT_AUTO, "auto",                                               \
        "Service level, or Ethernet priority. auto is 0."),                                        \
    UCT_RC_SETTING("TRAFFIC_CLASS", port.traffic_class, UINT_AUTO, "auto",                         \
        "Traffic class. auto is 106 (DSCP 26, with ECN) on RoCE v2, and otherwise 0."),            \
    UCT_RC_SETTING("HOP_LIMIT", port.hop_limit, UINT, "255",                                       \
        "How many routers a packet may pass."),                                                    \
    {"PATH_MTU", "default", "The largest packet, if it must be smaller than the port's.",          \
        UCS_SETTING_ENUM, offsetof(uct_rc_settings_t, port.path_mtu), uct_rc_mtu_names},           \
    UCT_RC_SETTING("SEG_SIZE", seg_size, SIZE, "8256",                                             \
        "Size of a send or receive buffer, and so of a message. Peers must agree on it."),         \
    UCT_RC_SETTING("TX_QUEUE_LEN", tx_queue_len, UINT, "256",                                      \
        "Slots in the send queue of each connection. A short send takes one to four."),            \
    UCT_RC_SETTING("TX_CQ_LEN", tx_cq_len, UINT, "4096",                                           \
        "Entries of the send completion queue, which bounds the sends in flight."),                \
    UCT_RC_SETTING("TX_CQ_MODERATION", tx_cq_moderation, UINT, "64",                               \
        "Short sends ask for a completion once in this many slots."),                              \
    UCT_RC_SETTING("TX_MAX_BUFS", tx_max_bufs, INT, "512",                                         \
        "The most send buffers, or -1 for no limit. They are registered as needed."),              \
    UCT_RC_SETTING("RX_QUEUE_LEN", rx_queue_len, UINT, "256",                                      \
        "Receive buffers, shared by all connections of an interface."),                            \
    UCT_RC_SETTING("RX_MAX_POLL", rx_max_poll, UINT, "16",                                         \
        "The most messages that an ordinary progress call delivers."),                             \
    UCT_RC_SETTING("MAX_RD_ATOMIC", max_rd_atomic, UINT_AUTO, "auto",                              \
        "Gets and atomics in flight on a connection. auto is the device's limit."),                \
    UCT_RC_SETTING("TIMEOUT", timeout, TIME, "0",                                                  \
        "How long the device waits for an acknowledgement before it sends again. 0 or auto is\n"   \
        "1s, or less if the keepalive interval is short."),                                        \
    UCT_RC_SETTING("RETRY_COUNT", retry_count, UINT, "7",                                          \
        "How often the device resends after a timeout before the connection fails."),              \
    UCT_RC_SETTING("RNR_TIMEOUT", rnr_timeout, TIME, "40us",                                       \
        "How long a sender waits when the receiver has no free buffer."),                          \
    UCT_RC_SETTING("RNR_RETRY_COUNT", rnr_retry_count, UINT, "7",                                  \
        "How often a sender retries for a free receive buffer before it fails. 7 is for ever."),   \
    UCT_RC_SETTING("CONNECT_TIMEOUT", connect_timeout, TIME, "10s",                                \
        "How long a peer may take to answer a request for a connection."),                         \
    UCT_RC_SETTING("LINGER", linger, TIME, "2s",                                                   \
        "How long closing an interface waits for peers that neither receive what was sent\n"       \
        "to them nor ask for more time.")
/* clang-format on */

/* Logs the first value that is out of range. */
ucs_status_t uct_rc_settings_check(const uct_rc_settings_t *settings, const char *prefix);

/* These encode a timeout for a QP, as the smallest code that waits at least that long. */
uint8_t uct_rc_timeout_code(const uct_rc_settings_t *settings, ucs_time_t keepalive_ns);
uint8_t uct_rc_rnr_timeout_code(double seconds);

/* Checks and converts the settings of RC transports. */
#include <uct/ib/rc/settings.h>

#include <ucs/debug/log.h>

#include <math.h>

const char *const uct_rc_mtu_names[] = {"default", "256", "512", "1024", "2048", "4096", NULL};

/* Replaces auto with a value that is in every range. */
static long uct_rc_unless_auto(unsigned value)
{
    return value == UCS_UINT_AUTO ? 1 : value;
}

ucs_status_t uct_rc_settings_check(const uct_rc_settings_t *settings, const char *prefix)
{
    const struct {
        const char *name;
        long value, min, max;
    } ranges[] = {
        {"GID_INDEX", uct_rc_unless_auto(settings->port.gid_index), 0, UINT8_MAX},
        {"PKEY", uct_rc_unless_auto(settings->port.pkey), 1, UINT16_MAX},
        {"SL", uct_rc_unless_auto(settings->port.sl), 0, 15},
        {"TRAFFIC_CLASS", uct_rc_unless_auto(settings->port.traffic_class), 0, UINT8_MAX},
        {"HOP_LIMIT", settings->port.hop_limit, 1, UINT8_MAX},
        {"SEG_SIZE", settings->seg_size == UCS_SIZE_AUTO ? 0 : settings->seg_size, 256, 1 << 24},
        {"TX_QUEUE_LEN", settings->tx_queue_len, 1, 16384},
        {"TX_CQ_LEN", settings->tx_cq_len, 4, 1 << 22},
        {"TX_MAX_BUFS", settings->tx_max_bufs == -1 ? 1 : settings->tx_max_bufs, 1, INT_MAX},
        {"RX_QUEUE_LEN", settings->rx_queue_len, 2, 32768},
        {"RX_MAX_POLL", settings->rx_max_poll, 1, UINT_MAX},
        {"MAX_RD_ATOMIC", uct_rc_unless_auto(settings->max_rd_atomic), 1, UINT8_MAX},
        {"RETRY_COUNT", settings->retry_count, 0, 7},
        {"RNR_RETRY_COUNT", settings->rnr_retry_count, 0, 7},
    };

    for (size_t i = 0; i < ucs_array_size(ranges); i++) {
        if (ranges[i].value < ranges[i].min || ranges[i].value > ranges[i].max) {
            ucs_error("cannot set UCX_%s%s to %ld: expected a number from %ld to %ld", prefix,
                      ranges[i].name, ranges[i].value, ranges[i].min, ranges[i].max);
            return UCS_ERR_INVALID_PARAM;
        }
    }
    return UCS_OK;
}

/*
 * Code n stands for 4.096 us * 2^n, and 0 for no timeout. The automatic timeout is chosen so that,
 * after rounding up, all retries of a probe take 1.5 to 3 keepalive intervals. It is at most 1 s,
 * and at least 8 ms so that congestion is not mistaken for a dead peer.
 */
uint8_t uct_rc_timeout_code(const uct_rc_settings_t *settings, ucs_time_t keepalive_ns)
{
    const double per_try = 1.5e-9 * keepalive_ns / (settings->retry_count + 1);
    const double seconds = settings->timeout ?: per_try > 1 ? 1 : ucs_max(per_try, 8e-3);
    uint8_t code = 1;

    while (code < 31 && 4.096e-6 * (1u << code) < seconds) {
        code++;
    }
    return isinf(seconds) ? 0 : code;
}

/* Codes 1, 2, 3, 4, 5, 6 ... stand for 10, 20, 30, 40, 60, 80 ... us. Code 0 is the longest. */
uint8_t uct_rc_rnr_timeout_code(double seconds)
{
    for (uint8_t code = 1; code < 32; code++) {
        unsigned microseconds = code == 1 ? 10 : (code % 2 == 0 ? 10u : 15u) << (code / 2);
        if (microseconds + 0.5 >= seconds * 1e6) {
            return code;
        }
    }
    return 0;
}

/* The part of the model that divides a transfer among rails. */
#include <ucp/model/model.h>

/* Stripes end on multiples of this, so that no page is written by two devices. */
#define UCP_STRIPE_ALIGN 4096

/* A further rail must save this many times its fixed costs. */
#define UCP_STRIPE_WORTH 4

static ucp_lane_t ucp_model_fastest(const ucp_model_t *model, ucp_lanes_t lanes)
{
    ucp_lane_t best = ucp_lanes_first(lanes);

    ucp_for_each_lane (lane, lanes) {
        best = model->lanes[lane].bandwidth > model->lanes[best].bandwidth ? lane : best;
    }
    return best;
}

/* Whether a further rail saves more than it costs, and its stripe is not below the minimum. */
static bool ucp_model_rail_pays(const ucp_lane_model_t *rail, double bandwidth, size_t min_stripe,
                                ucs_span_t *span)
{
    double fixed = rail->overhead + rail->latency + rail->distance + rail->registration.c;
    double total = bandwidth + rail->bandwidth;
    ucs_linear_func_t cost = {UCP_STRIPE_WORTH * fixed, rail->registration.m};
    ucs_linear_func_t saving = {0, 1 / bandwidth - 1 / total};
    ucs_linear_func_t stripe = {0, rail->bandwidth / total};
    ucs_linear_func_t least = {min_stripe > 0 ? min_stripe + UCP_STRIPE_ALIGN : -1.0, 0};

    return ucs_span_is_less(span, cost, saving) && ucs_span_is_less(span, least, stripe);
}

ucp_lanes_t ucp_model_span_rails(const ucp_model_t *model, ucp_lanes_t usable, bool is_rndv,
                                 ucs_span_t *span)
{
    unsigned most =
        ucs_min(is_rndv ? model->max_rndv_rails : model->max_rma_rails, (unsigned)UCP_MAX_RAILS);
    ucp_lanes_t chosen = 0;
    double bandwidth = 0;
    size_t min_stripe = 0;

    usable &= model->rails;
    while (usable != chosen && (chosen == 0 || ucp_lanes_count(chosen) < most)) {
        ucp_lane_t lane = ucp_model_fastest(model, usable & ~chosen);
        const ucp_lane_model_t *rail = &model->lanes[lane];
        size_t min_fragment = ucs_max(rail->put.min_zcopy, rail->get.min_zcopy);
        min_stripe = ucs_max(min_stripe, min_fragment);
        if (chosen != 0 && !ucp_model_rail_pays(rail, bandwidth, min_stripe, span)) {
            break;
        }
        chosen |= UCS_BIT(lane);
        bandwidth += rail->bandwidth;
    }
    return chosen;
}

size_t ucp_model_stripe_end(const ucp_model_t *model, ucp_lanes_t rails, ucp_lane_t lane,
                            size_t size)
{
    double total = 0, so_far = 0;

    if (rails >> lane == 1) {
        return size;
    }
    ucp_for_each_lane (each, rails) {
        total += model->lanes[each].bandwidth;
        so_far = each <= lane ? total : so_far;
    }
    return ucs_align_down((size_t)(size * (so_far / total)), UCP_STRIPE_ALIGN);
}

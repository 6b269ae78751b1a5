/* Choosing the lanes to a peer, from the two addresses. */
#include <ucp/core/lane.h>
#include <ucp/core/tables.h>

#include <ucs/config/value.h>

/* A lane is rated by its time for a message of the typical size for its role. */
#define UCP_TYPICAL_MESSAGE  1024
#define UCP_TYPICAL_TRANSFER (1024 * 1024)

/* A route through a router may not exist at all, so it must be much faster to be preferred. */
#define UCP_ROUTED_PENALTY 4

typedef enum {
    UCP_ROLE_MESSAGES,
    UCP_ROLE_BULK,
    UCP_ROLE_GPU,
    UCP_ROLE_ATOMICS
} ucp_role_t;

typedef struct {
    unsigned resource;
    const ucp_address_entry_t *entry; /* NULL if there is no candidate */
    double time;
    uint64_t tie_breaker;
} ucp_candidate_t;

/* A lane configuration while its lanes are being chosen. */
typedef struct {
    ucp_worker_h worker;
    const ucp_peer_address_t *peer;
    const ucp_lane_ends_t *ordered; /* the peer's choice, or NULL */
    ucp_lane_config_key_t key;
    const ucp_address_entry_t *entries[UCP_MAX_LANES]; /* the peer's end of each lane */
} ucp_selection_t;

static bool ucp_selection_is_network(const ucp_selection_t *selection, unsigned resource)
{
    return selection->worker->context->resources[resource].desc.dev_type == UCT_DEVICE_TYPE_NET;
}

static bool ucp_lane_qualifies(const ucp_selection_t *selection, ucp_role_t role,
                               const ucp_iface_t *iface, const ucp_address_entry_t *entry)
{
    const uint64_t one_sided = UCT_IFACE_FLAG_PUT_ZCOPY | UCT_IFACE_FLAG_GET_ZCOPY;
    uint64_t flags = iface->info.attr.cap.flags;

    switch (role) {
    case UCP_ROLE_MESSAGES:
        return (flags & UCT_IFACE_FLAG_AM_BCOPY) &&
               ucs_min(iface->info.attr.cap.am.max_bcopy, entry->max_copy) >= UCP_MIN_COPY;
    case UCP_ROLE_BULK:
    case UCP_ROLE_GPU:
        return (flags & one_sided) == one_sided && iface->md_info->has_plain_keys;
    default:
        return (flags & UCT_IFACE_FLAG_ATOMIC_DEVICE) &&
               entry->md == selection->peer->head->atomic_md;
    }
}

/* Replaces *best by a better candidate. The rating is symmetric, so that both sides agree. */
static void ucp_lane_consider(const ucp_selection_t *selection, ucp_role_t role, unsigned resource,
                              const ucp_address_entry_t *theirs, uct_reach_t least_reach,
                              ucp_candidate_t *best)
{
    const ucp_address_entry_t *ours = selection->worker->address.entries[resource];
    const ucp_iface_t *iface = &selection->worker->ifaces[resource];

    if (ours->transport != theirs->transport || ours->device_length != theirs->device_length ||
        ours->iface_length != theirs->iface_length ||
        (role == UCP_ROLE_GPU && !(ours->is_near_gpu && theirs->is_near_gpu)) ||
        !ucp_lane_qualifies(selection, role, iface, theirs)) {
        return;
    }
    uct_reach_t reach =
        uct_ext_iface_reach(iface->handle, theirs->bytes, ucp_address_entry_iface(theirs));
    if (reach < least_reach) {
        return;
    }

    const bool is_bulk = role == UCP_ROLE_BULK || role == UCP_ROLE_GPU;
    double size = is_bulk ? UCP_TYPICAL_TRANSFER : UCP_TYPICAL_MESSAGE;
    ucp_candidate_t candidate = {.resource = resource, .entry = theirs};
    candidate.time = iface->info.attr.overhead + (ours->latency + theirs->latency) / 2 +
                     size / ucs_min(ours->bandwidth, theirs->bandwidth);
    if (is_bulk) {
        candidate.time += ucs_linear_func_apply(iface->md_info->attr.reg_cost, size);
    }
    candidate.time *= reach == UCT_REACH_ROUTED ? UCP_ROUTED_PENALTY : 1;

    /* Equal hosts are cabled device N to device N. Among such pairs, random ids spread the load. */
    uint64_t their_id;
    memcpy(&their_id, ucp_address_entry_iface(theirs), sizeof(their_id));
    candidate.tie_breaker =
        (their_id ^ iface->info.id) >> 1 | (uint64_t)(resource != theirs->resource) << 63;

    if (best->entry == NULL || candidate.time < best->time ||
        (candidate.time == best->time && candidate.tie_breaker < best->tie_breaker)) {
        *best = candidate;
    }
}

/* Returns the lane for a candidate, which is an existing lane if that has the same two ends. */
static ucp_lane_t ucp_lane_add(ucp_selection_t *selection, ucp_candidate_t chosen)
{
    ucp_lane_config_key_t *key = &selection->key;
    const ucp_address_entry_t *entry = chosen.entry;

    for (ucp_lane_t lane = 0; lane < key->lane_count; lane++) {
        if (key->lanes[lane].resource == chosen.resource && selection->entries[lane] == entry) {
            return lane;
        }
    }
    if (entry == NULL || key->lane_count == UCP_MAX_LANES) {
        return UCP_NO_LANE;
    }
    selection->entries[key->lane_count] = entry;
    key->lanes[key->lane_count] =
        (ucp_lane_key_t){entry->latency,  entry->bandwidth, entry->max_copy,
                         chosen.resource, entry->resource,  .peer_md = entry->md};
    return key->lane_count++;
}

/* Whether a role may take this pair of devices, beside the lanes that it has already. */
static bool ucp_lane_is_allowed(const ucp_selection_t *selection, ucp_role_t role,
                                ucp_lanes_t beside, unsigned resource,
                                const ucp_address_entry_t *entry)
{
    const ucp_lane_ends_t *ordered = selection->ordered;

    if (ordered != NULL && selection->key.lane_count == 0) {
        return selection->worker->ifaces[resource].handle == ordered->iface &&
               entry->resource == ordered->peer_resource;
    }

    /* Lanes share no device, except that all lanes for atomics lead to the same NIC of the peer. */
    ucp_for_each_lane (lane, beside) {
        const ucp_lane_key_t *other = &selection->key.lanes[lane];
        if (other->resource == resource ||
            (other->peer_resource == entry->resource && role != UCP_ROLE_ATOMICS)) {
            return false;
        }
    }
    return beside == 0 || ucp_selection_is_network(selection, resource);
}

/* Adds the best lane for a role. Only the first lane of a role may lead through a router. */
static ucp_lane_t ucp_lane_select(ucp_selection_t *selection, ucp_role_t role, ucp_lanes_t beside)
{
    uct_reach_t least_reach = beside == 0 ? UCT_REACH_ROUTED : UCT_REACH_DIRECT;
    ucp_candidate_t best = {0};

    for (unsigned i = 0; i < selection->worker->context->resource_count; i++) {
        for (unsigned j = 0; j < selection->peer->head->count; j++) {
            const ucp_address_entry_t *entry = selection->peer->entries[j];
            if (ucp_lane_is_allowed(selection, role, beside, i, entry)) {
                ucp_lane_consider(selection, role, i, entry, least_reach, &best);
            }
        }
    }
    return ucp_lane_add(selection, best);
}

/* Returns the given lane and, if that is on a network, further lanes that can work beside it. */
static ucp_lanes_t ucp_lanes_select(ucp_selection_t *selection, ucp_role_t role, ucp_lane_t lane)
{
    ucp_lanes_t lanes = UCS_BIT(lane);

    while (ucp_selection_is_network(selection, selection->key.lanes[lane].resource) &&
           ucp_lanes_count(lanes) < UCP_MAX_RAILS &&
           (lane = ucp_lane_select(selection, role, lanes)) != UCP_NO_LANE) {
        lanes |= UCS_BIT(lane);
    }
    return lanes;
}

/* Returns the byte streams to stripe over. One from a device to itself would add no bandwidth. */
static ucp_lanes_t ucp_select_streams(const ucp_selection_t *selection)
{
    ucp_lanes_t streams = 0;

    ucp_for_each_lane (lane, selection->key.message_lanes) {
        unsigned resource = selection->key.lanes[lane].resource;
        const ucp_address_entry_t *ours = selection->worker->address.entries[resource];
        if (selection->worker->ifaces[resource].info.is_byte_stream &&
            memcmp(ours->bytes, selection->entries[lane]->bytes, ours->device_length) != 0) {
            streams |= UCS_BIT(lane);
        }
    }
    return streams & UCS_BIT(UCP_LANE_ORDERED) ? streams : 0;
}

static void ucp_lane_config_log(ucp_worker_h worker, const ucp_lane_config_t *config)
{
    char rails[UCP_MAX_LANES * (UCP_LANE_NAME_MAX + 1)] = "";

    ucp_for_each_lane (lane, config->key.rails ?: UCS_BIT(UCP_LANE_ORDERED)) {
        ucs_text_append(rails, sizeof(rails), " %s", config->ifaces[lane]->name);
    }
    ucs_info("worker %s: new lanes: messages by %s, puts and gets by%s", worker->name,
             config->ifaces[UCP_LANE_ORDERED]->name, rails);
}

static const ucp_lane_config_t *ucp_lane_config_get(ucp_worker_h worker,
                                                    const ucp_peer_address_t *peer,
                                                    const ucp_lane_config_key_t *key)
{
    ucp_lane_config_t *config;
    for (config = worker->configs; config != NULL; config = config->next) {
        if (memcmp((const char *)&config->key, (const char *)key, sizeof(*key)) == 0) {
            return config;
        }
    }

    config = calloc(1, sizeof(*config));
    if (config == NULL) {
        return NULL;
    }
    config->key = *key;
    config->next = worker->configs;
    worker->configs = config;
    for (ucp_lane_t lane = 0; lane < key->lane_count; lane++) {
        config->ifaces[lane] = &worker->ifaces[key->lanes[lane].resource];
    }
    ucp_lane_config_log(worker, config);
    ucp_lane_config_check_rdma(worker, peer, config);
    ucp_tables_init(worker, config);
    return config;
}

void ucp_lane_configs_free(ucp_worker_h worker)
{
    while (worker->configs != NULL) {
        ucp_lane_config_t *config = worker->configs;
        worker->configs = config->next;
        for (ucs_memory_type_t type = 0; type < UCS_MEMORY_TYPE_LAST; type++) {
            free(config->tables[type]);
        }
        free(config);
    }
}

static void ucp_lane_config_explain_unreachable(ucp_worker_h worker, const ucp_peer_address_t *peer)
{
    char tried[256] = "";

    for (unsigned i = 0; i < worker->context->resource_count; i++) {
        ucs_text_append(tried, sizeof(tried), " %s", worker->ifaces[i].name);
    }
    ucs_error("the peer, on %s host, is unreachable: none of its %u transports can be reached by"
              "%s; check UCX_TLS and UCX_NET_DEVICES on both sides",
              peer->head->host_id == ucs_sys_host_id() ? "this" : "another", peer->head->count,
              tried);
}

static bool ucp_lane_reaches_gpus(const ucp_selection_t *selection, ucp_lane_t lane)
{
    ucp_worker_h worker = selection->worker;

    return lane != UCP_NO_LANE &&
           (worker->ifaces[selection->key.lanes[lane].resource].info.memory_types &
            worker->context->copied_types);
}

/* A buffer may be on any GPU, so after the GPU rail, further NICs take the lanes that are left. */
static void ucp_select_gpu_rails(ucp_selection_t *selection)
{
    ucp_lane_config_key_t *key = &selection->key;
    const ucp_lane_t gpu_rail = ucp_lane_select(selection, UCP_ROLE_GPU, 0);

    for (ucp_lane_t lane = key->bulk; ucp_lane_reaches_gpus(selection, lane);
         lane = ucp_lane_select(selection, UCP_ROLE_BULK, key->rails)) {
        key->rails |= UCS_BIT(lane);
    }
    key->gpu_rail = gpu_rail != UCP_NO_LANE ? UCS_BIT(gpu_rail) & ~key->rails : 0;
    key->rails |= key->gpu_rail;
}

/* Gives every other role its lanes, once the ordered lane has been chosen. */
static void ucp_select_other_lanes(ucp_selection_t *selection)
{
    ucp_lane_config_key_t *key = &selection->key;

    key->bulk = ucp_lane_select(selection, UCP_ROLE_BULK, 0);
    key->atomic = ucp_lane_select(selection, UCP_ROLE_ATOMICS, 0);
    key->message_lanes = key->is_loopback
                             ? UCS_BIT(UCP_LANE_ORDERED)
                             : ucp_lanes_select(selection, UCP_ROLE_MESSAGES, UCP_LANE_ORDERED);
    key->rails = key->bulk != UCP_NO_LANE ? ucp_lanes_select(selection, UCP_ROLE_BULK, key->bulk)
                                          : ucp_select_streams(selection);
    if (key->atomic != UCP_NO_LANE && !key->is_loopback) {
        ucp_lane_select(selection, UCP_ROLE_ATOMICS, UCS_BIT(key->atomic)); /* a spare */
    }
    if (ucp_lane_reaches_gpus(selection, key->bulk)) {
        ucp_select_gpu_rails(selection);
    }
}

ucs_status_t ucp_lanes_init(ucp_ep_h ep, const ucp_peer_address_t *peer, uint64_t key,
                            const ucp_lane_ends_t *ordered)
{
    ucp_worker_h worker = ep->worker;
    ucp_selection_t selection = {.worker = worker, .peer = peer, .ordered = ordered};

    if (ucp_lane_select(&selection, UCP_ROLE_MESSAGES, 0) == UCP_NO_LANE) {
        ucp_lane_config_explain_unreachable(worker, peer);
        return UCS_ERR_UNREACHABLE;
    }
    selection.key.is_same_host = peer->head->host_id == worker->address.head->host_id;
    selection.key.is_loopback = peer->head->worker_id == worker->id;
    ucp_select_other_lanes(&selection);

    size_t size = sizeof(ucp_ep_peer_t);
    for (ucp_lane_t lane = 0; lane < selection.key.lane_count; lane++) {
        size += ucp_address_entry_size(selection.entries[lane]);
    }
    const ucp_lane_config_t *config = ucp_lane_config_get(worker, peer, &selection.key);
    ucp_ep_peer_t *kept = config != NULL ? realloc(ep->peer, size) : NULL;
    if (kept == NULL) {
        return ucs_no_memory("an endpoint");
    }

    *kept = (ucp_ep_peer_t){key, peer->head->context_id, peer->head->window, false};
    void *end = kept->entries;
    for (ucp_lane_t lane = 0; lane < config->key.lane_count; lane++) {
        const ucp_address_entry_t *entry = selection.entries[lane];
        end = mempcpy(end, entry, ucp_address_entry_size(entry));
        uct_ext_iface_admit(config->ifaces[lane]->handle, ucp_address_entry_iface(entry));
    }
    ep->peer = kept;
    ep->config = config;
    return UCS_OK;
}

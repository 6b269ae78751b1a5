/*
 * RDMA writes that the responder has taken, and that its CPUs cannot see yet.
 *
 * A write has two moments. It is *placed* when the adapter has sent it towards memory, and only
 * then acknowledged. With adaptive routing that may be after later writes and reads of its QP, but
 * never after a later send or atomic. It is *visible* when it has crossed PCIe. One adapter's
 * placed writes cross in order, and its reads, atomics and receives push them ahead of themselves.
 */
#include "engine.h"

struct pending_write {
    TAILQ_ENTRY(pending_write) link;
    const struct model_device *device;
    uint32_t qpn;
    uint64_t placed_ns, visible_ns;
    uint8_t *target;
    uint32_t size;
    uint8_t data[];
};

/* In the order of placed_ns. */
static TAILQ_HEAD(write_list, pending_write) writes = TAILQ_HEAD_INITIALIZER(writes);

static void store(uint8_t *target, const uint8_t *data, uint32_t size)
{
    model_pieces_write(&(struct model_pieces){1, {{target, size}}}, 0, data, size);
}

static void land(struct pending_write *write)
{
    TAILQ_REMOVE(&writes, write, link);
    store(write->target, write->data, write->size);
    free(write);
}

/* Lands the device's writes that are placed by this time, and all of this QP's. */
static void push(const struct model_device *device, uint64_t time_ns, uint32_t qpn)
{
    for (struct pending_write *write = TAILQ_FIRST(&writes), *next; write != NULL; write = next) {
        next = TAILQ_NEXT(write, link);
        if (write->device == device && (write->placed_ns <= time_ns || write->qpn == qpn)) {
            land(write);
        }
    }
}

void model_landing_push_placed(const struct model_device *device)
{
    push(device, model_now_ns(), 0);
}

void model_landing_push_qp(const struct model_qp *qp)
{
    push(model_qp_device(qp), model_now_ns(), qp->object.id);
}

void model_landing_push_all(const struct model_device *device)
{
    push(device, UINT64_MAX, 0);
}

/* The first packet of a burst takes the slow route, and so does every third after it. */
static uint64_t choose_placement(struct model_qp *qp, uint64_t now_ns)
{
    const uint64_t detour_ns = model_control_reorder_ns();

    qp->burst_packets = now_ns < qp->last_placed_ns ? qp->burst_packets + 1 : 0;
    if (detour_ns == 0 || qp->burst_packets % 3 != 0) {
        return now_ns;
    }
    return qp->last_placed_ns = now_ns + detour_ns;
}

uint64_t model_landing_write(struct model_qp *qp, uint8_t *target, const uint8_t *data,
                             uint32_t size)
{
    const struct model_device *device = model_qp_device(qp);
    const uint64_t now_ns = model_now_ns(), placed_ns = choose_placement(qp, now_ns);
    const bool is_prompt = placed_ns == now_ns && device->late_ns == 0;
    struct pending_write *write = is_prompt ? NULL : malloc(sizeof(*write) + size);

    if (write == NULL) {
        push(device, now_ns, 0);
        store(target, data, size);
        return qp->last_placed_ns;
    }

    *write = (struct pending_write){.device = device,
                                    .qpn = qp->object.id,
                                    .placed_ns = placed_ns,
                                    .visible_ns = placed_ns + device->late_ns,
                                    .target = target,
                                    .size = size};
    memcpy(write->data, data, size);

    struct pending_write *before = TAILQ_LAST(&writes, write_list);
    while (before != NULL && before->placed_ns > placed_ns) {
        before = TAILQ_PREV(before, write_list, link);
    }
    if (before != NULL) {
        TAILQ_INSERT_AFTER(&writes, before, write, link);
    } else {
        TAILQ_INSERT_HEAD(&writes, write, link);
    }
    return qp->last_placed_ns;
}

bool model_landing_progress(void)
{
    const uint64_t now_ns = model_now_ns();
    bool is_blocked[MODEL_MAX_DEVICES] = {false};
    bool landed = false;

    for (struct pending_write *write = TAILQ_FIRST(&writes), *next; write != NULL; write = next) {
        next = TAILQ_NEXT(write, link);
        is_blocked[write->device->index] |= write->visible_ns > now_ns;
        if (!is_blocked[write->device->index]) {
            land(write);
            landed = true;
        }
    }
    return landed;
}

/* After a fork: the writes are the parent's. */
void model_landing_forget(void)
{
    TAILQ_INIT(&writes);
}

/*
 * The faults that a test asks for, through the environment or through the functions of
 * mlx5_model.h, which take the lock themselves.
 */
#include "queues.h"

static struct {
    bool has_read_settings;
    bool holds_sends, holds_answers;
    unsigned datagrams_to_lose;
    unsigned wqes_until_failure; /* 0 if none is to fail */
    int opcode;
    uint8_t syndrome;
    int atomics;
    uint64_t reorder_ns;
    unsigned outage_device;
    unsigned wqes_until_outage; /* 0 if none is to come */
    uint64_t outage_ns;         /* 0 for ever */
    uint64_t outage_end_ns;     /* 0 unless one is under way, and will end */
} control = {.atomics = MLX5_MODEL_ANY};

static bool is_meant(int wanted, const struct model_device *device)
{
    return wanted == MLX5_MODEL_ANY || wanted == (int)device->index;
}

static void raise_on_device(const struct model_device *device, enum ibv_event_type type)
{
    MODEL_FOR_EACH (model_context, context, MODEL_CONTEXT) {
        if (context->device == device && context->async_queue >= 0) {
            model_event_raise(&context->object, type);
        }
    }
}

static void switch_port(struct model_device *device, bool up)
{
    if (device->port_down == up) {
        device->port_down = !up;
        raise_on_device(device, up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
    }
}

void model_control_read_settings(void)
{
    if (control.has_read_settings) {
        return;
    }

    control.has_read_settings = true;
    control.datagrams_to_lose = model_setting("MLX5_MODEL_LOSE_DATAGRAMS", 0);
    control.wqes_until_failure = model_setting("MLX5_MODEL_FAIL_WQE", 0);
    control.opcode = model_setting("MLX5_MODEL_FAIL_OPCODE", MLX5_MODEL_ANY);
    control.syndrome =
        model_setting("MLX5_MODEL_FAIL_SYNDROME", MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR);

    const unsigned device = model_setting("MLX5_MODEL_TROUBLED_DEVICE", 0) % MODEL_MAX_DEVICES;
    model_devices[device].delay_ns = model_setting("MLX5_MODEL_DELAY_US", 0) * 1000;
    model_devices[device].late_ns = model_setting("MLX5_MODEL_LATE_US", 0) * 1000;
    control.reorder_ns = model_setting("MLX5_MODEL_REORDER_US", 0) * 1000;
    control.outage_device = device;
    control.wqes_until_outage = model_setting("MLX5_MODEL_PORT_DOWN_WQE", 0);
    control.outage_ns = model_setting("MLX5_MODEL_PORT_DOWN_MS", 0) * 1000000;
}

enum ibv_atomic_cap model_control_atomics(void)
{
    return control.atomics != MLX5_MODEL_ANY ? (uint64_t)control.atomics
                                             : model_setting("MLX5_MODEL_ATOMICS", IBV_ATOMIC_HCA);
}

uint64_t model_control_reorder_ns(void)
{
    return control.reorder_ns;
}

/* Called once for each RC send WQE, before it leaves. */
void model_control_note_wqe(struct model_device *device)
{
    if (device->index == control.outage_device && control.wqes_until_outage != 0 &&
        --control.wqes_until_outage == 0) {
        switch_port(device, false);
        control.outage_end_ns = control.outage_ns != 0 ? model_now_ns() + control.outage_ns : 0;
    }
}

void model_control_watch_clock(void)
{
    if (control.outage_end_ns != 0 && model_now_ns() >= control.outage_end_ns) {
        control.outage_end_ns = 0;
        switch_port(&model_devices[control.outage_device], true);
    }
}

bool model_control_holds_sends(void)
{
    return control.holds_sends;
}

bool model_control_holds_answers(void)
{
    return control.holds_answers;
}

bool model_control_loses_datagram(void)
{
    if (control.datagrams_to_lose == 0) {
        return false;
    }

    control.datagrams_to_lose--;
    return true;
}

/* Returns the syndrome with which this WQE is to fail, or 0. */
uint8_t model_control_fails_wqe(uint8_t opcode)
{
    if (control.wqes_until_failure == 0 ||
        (control.opcode != MLX5_MODEL_ANY && control.opcode != opcode)) {
        return 0;
    }
    return --control.wqes_until_failure == 0 ? control.syndrome : 0;
}

/* Takes the lock, and catches up so that the call comes after all that was posted before it. */
static void enter(void)
{
    model_lock();
    model_control_read_settings();
    model_adapter_pass();
}

static uint64_t count(int device, enum mlx5_model_count which)
{
    uint64_t sum = 0;

    enter();
    for (int i = 0; i < MODEL_MAX_DEVICES; i++) {
        sum += is_meant(device, &model_devices[i]) ? model_devices[i].counts[which] : 0;
    }
    model_unlock();
    return sum;
}

static void fail_wqe(unsigned nth, int opcode, uint8_t syndrome)
{
    enter();
    control.wqes_until_failure = nth;
    control.opcode = opcode;
    control.syndrome = syndrome;
    model_unlock();
}

static void lose_datagrams(unsigned number)
{
    enter();
    control.datagrams_to_lose = number;
    model_unlock();
}

static void hold_sends(bool hold)
{
    enter();
    control.holds_sends = hold;
    model_unlock();
}

static void set_port(int index, bool up)
{
    enter();
    for (int i = 0; i < MODEL_MAX_DEVICES; i++) {
        if (is_meant(index, &model_devices[i])) {
            switch_port(&model_devices[i], up);
        }
    }
    model_unlock();
}

static void set_link(int index, bool up)
{
    enter();
    for (int i = 0; i < MODEL_MAX_DEVICES; i++) {
        if (is_meant(index, &model_devices[i])) {
            model_devices[i].link_down = !up;
        }
    }
    model_unlock();
}

static void fail_device(int index)
{
    enter();
    for (int i = 0; i < MODEL_MAX_DEVICES; i++) {
        if (is_meant(index, &model_devices[i])) {
            raise_on_device(&model_devices[i], IBV_EVENT_DEVICE_FATAL);
        }
    }
    MODEL_FOR_EACH (model_qp, qp, MODEL_QP) {
        if (is_meant(index, model_qp_device(qp)) && qp->state != IBV_QPS_RESET) {
            model_qp_enter_error(qp);
        }
    }
    model_unlock();
}

static void delay_sends(int index, unsigned microseconds)
{
    enter();
    for (int i = 0; i < MODEL_MAX_DEVICES; i++) {
        if (is_meant(index, &model_devices[i])) {
            model_devices[i].delay_ns = microseconds * 1000ull;
        }
    }
    model_unlock();
}

static void set_atomics(int capability)
{
    enter();
    control.atomics = capability;
    model_unlock();
}

static void hold_answers(bool hold)
{
    enter();
    control.holds_answers = hold;
    model_unlock();
}

static void reorder_writes(unsigned microseconds)
{
    enter();
    control.reorder_ns = microseconds * 1000ull;
    model_unlock();
}

static void show_writes_late(int index, unsigned microseconds)
{
    enter();
    for (int i = 0; i < MODEL_MAX_DEVICES; i++) {
        if (is_meant(index, &model_devices[i])) {
            model_landing_push_placed(&model_devices[i]);
            model_devices[i].late_ns = microseconds * 1000ull;
        }
    }
    model_unlock();
}

MODEL_EXPORT const struct mlx5_model mlx5_model_api = {
    count,       fail_wqe,    lose_datagrams, hold_sends,   set_port,       set_link,
    fail_device, delay_sends, set_atomics,    hold_answers, reorder_writes, show_writes_late};

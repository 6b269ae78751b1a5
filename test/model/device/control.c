/*
 * The faults that a test asks for, through the environment or through the functions of
 * mlx5_model.h, which take the lock themselves.
 */
#include "queues.h"

static struct {
    bool has_read_settings;
    bool holds_sends;
    unsigned datagrams_to_lose;
    unsigned wqes_until_failure; /* 0 if none is to fail */
    int opcode;
    uint8_t syndrome;
} control;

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
}

bool model_control_holds_sends(void)
{
    return control.holds_sends;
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
        sum += device == MLX5_MODEL_ANY || device == i ? model_devices[i].counts[which] : 0;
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
        struct model_device *device = &model_devices[i];
        if ((index != MLX5_MODEL_ANY && index != i) || device->port_down == !up) {
            continue;
        }

        device->port_down = !up;
        MODEL_FOR_EACH (model_context, context, MODEL_CONTEXT) {
            if (context->device == device && context->async_queue >= 0) {
                model_event_raise(&context->object,
                                  up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
            }
        }
    }
    model_unlock();
}

MODEL_EXPORT const struct mlx5_model mlx5_model_api = {count, fail_wqe, lose_datagrams, hold_sends,
                                                       set_port};

/*
 * A context's doorbell registers: hands them out to QPs, and notices writes to them.
 *
 * They are plain memory, so a later write hides an earlier one. A write that names a QP of its page
 * therefore makes the adapter read the send records of all QPs on that page. WQEs are executed from
 * the ring; a BlueFlame copy is only counted and compared.
 */
#include "engine.h"

#include <rdma/mlx5-abi.h>

#define PER_PAGE         2 /* registers */
#define NUM_PAGES        (MODEL_MAX_REGISTERS / PER_PAGE)
#define FIRST_REGISTER   0x800
#define HALF_SIZE        (MODEL_REGISTER_SIZE / 2)
#define HALF_WORDS       (HALF_SIZE / sizeof(uint64_t))
#define NUM_MAP_COMMANDS (MLX5_IB_MMAP_ALLOC_WC + 1)

/* Register numbers, and so pages, run through the static ones and then the dynamic ones. */
struct model_uar {
    uint8_t *file;
    size_t page_size;
    unsigned num_static, num_exclusive;
    unsigned users[2 * MODEL_MAX_REGISTERS];
    LIST_HEAD(, model_qp) pages[2 * NUM_PAGES];
};

static size_t file_size(const struct model_uar *uar)
{
    return uar->page_size * NUM_PAGES * NUM_MAP_COMMANDS;
}

struct model_uar *model_uar_create(int fd)
{
    struct model_uar *uar = calloc(1, sizeof(*uar));

    if (uar == NULL) {
        return NULL;
    }

    uar->page_size = sysconf(_SC_PAGESIZE);
    uar->file = ftruncate(fd, file_size(uar)) == 0 ? model_map(fd, file_size(uar)) : NULL;
    if (uar->file == NULL) {
        free(uar);
        return NULL;
    }
    return uar;
}

void model_uar_destroy(struct model_uar *uar)
{
    model_unmap(uar->file, file_size(uar));
    free(uar);
}

bool model_uar_configure(struct model_uar *uar, unsigned num_static, unsigned num_exclusive)
{
    uar->num_static = num_static;
    uar->num_exclusive = num_exclusive;
    return num_static <= MODEL_MAX_REGISTERS && num_exclusive < num_static;
}

static void attach(struct model_qp *qp, unsigned number)
{
    struct model_uar *uar = qp->object.context->uar;

    qp->register_number = number;
    uar->users[number]++;
    LIST_INSERT_HEAD(&uar->pages[number / PER_PAGE], qp, on_page);
}

/*
 * libmlx5 takes no lock on the last few registers, so each goes to one QP; the others are shared,
 * and register 0, which has no BlueFlame, is the last resort. Returns libmlx5's index for it.
 */
uint32_t model_uar_attach_static(struct model_qp *qp)
{
    const struct model_uar *uar = qp->object.context->uar;
    unsigned best = 0;

    for (unsigned number = uar->num_static - 1; number > 0; number--) {
        bool is_taken = number >= uar->num_static - uar->num_exclusive && uar->users[number] != 0;
        if (!is_taken && (best == 0 || uar->users[number] < uar->users[best])) {
            best = number;
        }
    }

    attach(qp, best);
    return best / PER_PAGE * 4 + best % PER_PAGE;
}

void model_uar_attach_dynamic(struct model_qp *qp, unsigned index)
{
    attach(qp, MODEL_MAX_REGISTERS + index);
}

void model_uar_detach(struct model_qp *qp)
{
    qp->object.context->uar->users[qp->register_number]--;
    LIST_REMOVE(qp, on_page);
}

/* Empties a half register into `copy`, and says whether it held more than the first word. */
static bool take_write(uint64_t *half, uint64_t *copy)
{
    uint64_t rest = 0;

    /* Pairs with the barrier that a driver puts between the record and the register. */
    copy[0] = __atomic_exchange_n(&half[0], 0, __ATOMIC_ACQ_REL);
    for (size_t i = 1; i < HALF_WORDS; i++) {
        copy[i] = __atomic_load_n(&half[i], __ATOMIC_RELAXED);
        if (copy[i] != 0) {
            __atomic_store_n(&half[i], 0, __ATOMIC_RELAXED);
            rest |= copy[i];
        }
    }
    return rest != 0;
}

/* A copy that differs proves nothing: it may have been caught half-written. */
static bool equals_ring(const struct model_qp *qp, const struct mlx5_wqe_ctrl_seg *copy)
{
    const size_t size = model_wqe_size(copy);
    uint8_t wqe[HALF_SIZE];

    if (size > HALF_SIZE || qp->sq.size == 0) {
        return false;
    }

    model_wqe_copy(&qp->sq, be32toh(copy->opmod_idx_opcode) >> 8, wqe, size);
    return memcmp(wqe, copy, size) == 0;
}

static void ring(struct model_context *context, unsigned page, uint64_t *half)
{
    union {
        uint64_t words[HALF_WORDS];
        struct mlx5_wqe_ctrl_seg control;
    } copy;
    const bool is_blueflame = take_write(half, copy.words);
    const uint32_t qpn = be32toh(copy.control.qpn_ds) >> 8;
    struct model_qp *qp = model_object_owned(context, MODEL_QP, qpn);

    if (qp == NULL || qp->register_number / PER_PAGE != page || qp->state == IBV_QPS_RESET) {
        model_log("ignored a doorbell for QP 0x%x, which is not on that page or is in RESET", qpn);
        model_count(&context->object, MLX5_MODEL_ERROR, 1);
        return;
    }

    model_count(&qp->object, is_blueflame ? MLX5_MODEL_BLUEFLAME : MLX5_MODEL_DOORBELL, 1);
    model_count(&qp->object, MLX5_MODEL_BLUEFLAME_EXACT,
                is_blueflame && equals_ring(qp, &copy.control));

    struct model_qp *neighbour;
    LIST_FOREACH (neighbour, &context->uar->pages[page], on_page) {
        model_requester_read_record(neighbour);
    }

    const uint16_t index = be32toh(copy.control.opmod_idx_opcode) >> 8;
    if ((uint16_t)(qp->sq.posted - index - 1) >= MODEL_MAX_QUEUE) {
        model_log("QP 0x%x: the doorbell for WQE %u came before its record", qpn, index);
        model_count(&qp->object, MLX5_MODEL_ERROR, 1);
    }
}

/* Looks at a page as the client maps it with one mmap command. */
static bool watch_mapping(struct model_context *context, unsigned page, unsigned command)
{
    const struct model_uar *uar = context->uar;
    uint8_t *start = uar->file + (command * NUM_PAGES + page % NUM_PAGES) * uar->page_size;
    bool rang = false;

    for (unsigned i = 0; i < 2 * PER_PAGE; i++) {
        uint64_t *half = (uint64_t *)(start + FIRST_REGISTER + i * HALF_SIZE);
        if (__atomic_load_n(half, __ATOMIC_RELAXED) != 0) {
            ring(context, page, half);
            rang = true;
        }
    }
    return rang;
}

bool model_doorbells_watch(void)
{
    bool rang = false;

    MODEL_FOR_EACH (model_context, context, MODEL_CONTEXT) {
        for (unsigned page = 0; page < 2 * NUM_PAGES; page++) {
            if (LIST_EMPTY(&context->uar->pages[page])) {
                continue;
            }
            if (page < NUM_PAGES) {
                rang |= watch_mapping(context, page, MLX5_IB_MMAP_REGULAR_PAGE);
                rang |= watch_mapping(context, page, MLX5_IB_MMAP_NC_PAGE);
            } else {
                rang |= watch_mapping(context, page, MLX5_IB_MMAP_ALLOC_WC);
            }
        }
    }
    return rang;
}

/*
 * A copier has a GPU copy to and from device memory in the background. Each worker has one.
 *
 * The GPU copies host data only from and to pinned memory, of which each of the copier's queues has
 * a fixed amount. A copy may keep its host buffer for as long as a peer takes, so the pinned memory
 * can run out. A copy then gets a buffer on the heap, and uses a reserved part of the pinned memory
 * only while the GPU works on it. So no peer can hold up the transfers of another.
 */
#pragma once

#include <ucp/mem/data.h>

#include <ucs/datastruct/list.h>
#include <ucs/datastruct/pool.h>

/* No copy with a host buffer is longer. */
#define UCP_COPY_MAX (640 * 1024UL)

typedef enum {
    UCP_COPY_IN,  /* to the device data */
    UCP_COPY_OUT, /* from it */
} ucp_copy_direction_t;

typedef struct ucp_copy {
    ucs_list_link_t link;
    struct ucp_copy *next; /* in its data's stage */
    struct ucp_copy_queue *queue;
    ucp_data_t data; /* where the copy starts */
    size_t length;
    size_t room;            /* of `bytes`; 0 if they are device memory */
    char *bytes;            /* the other end of the copy */
    char *bounce;           /* reserved pinned memory that stands in for `bytes`, or NULL */
    uct_completion_t *comp; /* NULL before the posting, and after the completion */
    ucs_status_t status;    /* the first error */
    ucp_copy_direction_t direction;
    bool has_ended;
    bool is_marked;              /* the queue has a mark behind it */
    uct_accel_mapping_h mapping; /* these two are for `bytes` in device memory */
    uct_accel_key_t key;
} ucp_copy_t;

typedef struct {
    ucs_list_link_t queues;
    ucs_list_link_t ended; /* copies whose completions have not been called */
    ucs_pool_t copies;
    size_t pending; /* copies between their posting and their completion */
    size_t pinned_size;
} ucp_copier_t;

/* Each queue pins this much at its first use. A copy may be a quarter of that at most. */
void ucp_copier_init(ucp_copier_t *copier, size_t pinned_size);

/* No copy may be left. */
void ucp_copier_cleanup(ucp_copier_t *copier);

/*
 * Makes a copy that starts at the data's offset, with a host buffer of this length. With
 * must_be_pinned, returns UCS_ERR_NO_RESOURCE rather than use the heap. Logs other failures.
 */
ucs_status_t ucp_copy_new(ucp_copier_t *copier, const ucp_data_t *data, size_t length,
                          ucp_copy_direction_t direction, bool must_be_pinned, ucp_copy_t **copy_p);

/*
 * Makes a copy between all of the data and a peer's device memory. Returns UCS_ERR_UNREACHABLE,
 * which is not logged, if the key does not lead there. Reading from the peer fails with
 * UCS_ERR_INVALID_ADDR if the peer revokes the key before the copy has ended.
 */
ucs_status_t ucp_copy_new_direct(ucp_copier_t *copier, const ucp_data_t *data,
                                 const uct_accel_key_t *key, uint64_t address,
                                 ucp_copy_direction_t direction, ucp_copy_t **copy_p);

/*
 * Starts a copy, and counts it in the completion. The copier then frees it, unless it is a copy out
 * to its host buffer.
 */
void ucp_copy_post(ucp_copy_t *copy, uct_completion_t *comp);

/* Whether a posted copy has ended. Asks the GPU, but calls no completion. */
bool ucp_copy_test(ucp_copy_t *copy);

/*
 * For a copy that has not been posted, or has ended. If its completion has not been called, this
 * only takes the copy out of the count, which must not be the last.
 */
void ucp_copy_free(ucp_copy_t *copy);

/* Calls the completions of the copies that have ended, and returns how many there were. */
unsigned ucp_copier_progress(ucp_copier_t *copier, bool must_wait);

/* Has the GPU write to an eventfd when there is progress to make. Returns false if it cannot. */
bool ucp_copier_arm(ucp_copier_t *copier, int fd);

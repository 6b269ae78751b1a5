/*
 * A user's buffer of any datatype and memory type, as a sequence of bytes that is packed or
 * unpacked in order. Code outside this folder never loads or stores those bytes itself. It may give
 * their address to a transport if the data is plain (contiguous host memory), or if the lane
 * reaches its memory type.
 */
#pragma once

#include <ucp/mem/memory_type.h>

#include <ucs/arch/cpu.h>

typedef struct {
    ucp_generic_dt_ops_t ops;
    void *context;
} ucp_dt_generic_t;

/* Puts of device data, or answers to gets, that are queued in a row and can be staged together. */
typedef enum {
    UCP_BATCH_NONE,
    UCP_BATCH_FIRST,
    UCP_BATCH_FOLLOWS /* it may be staged as soon as the one before it is */
} ucp_batch_t;

/* For host memory, must_wait, batch, device, stage and region_owner are not set. */
typedef struct {
    void *buffer; /* the bytes, the IOV entry at `offset`, or a generic type's state */
    size_t length;
    size_t offset;
    uint8_t kind;        /* enum ucp_dt_type */
    uint8_t memory_type; /* ucs_memory_type_t; host for a generic datatype */
    bool must_wait;      /* copies wait for the GPU, since the call must not leave a request */
    ucp_batch_t batch : 8;
    ucs_sys_device_t device;
    union {
        size_t entry_offset; /* within the IOV entry */
        const ucp_dt_generic_t *generic;
        uint64_t region; /* the id of our region that a peer's put or get names */
    };
    struct ucp_copy *stage;     /* see stage.h */
    ucp_context_h region_owner; /* NULL unless it is a region's */
} ucp_data_t;

UCS_INLINE ucp_datatype_t ucp_param_datatype(const ucp_request_param_t *param)
{
    return param->op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE ? param->datatype
                                                            : ucp_dt_make_contig(1);
}

UCS_INLINE bool ucp_dt_is_contiguous(ucp_datatype_t datatype)
{
    return (datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_CONTIG;
}

UCS_INLINE size_t ucp_dt_contiguous_length(ucp_datatype_t datatype, size_t count)
{
    return count * (datatype >> UCP_DATATYPE_SHIFT);
}

UCS_INLINE void ucp_data_init_bytes(ucp_data_t *data, const void *buffer, size_t length)
{
    data->buffer = (void *)buffer;
    data->length = length;
    data->offset = 0;
    data->kind = UCP_DATATYPE_CONTIG;
    data->memory_type = UCS_MEMORY_TYPE_HOST;
}

ucs_status_t ucp_data_init_other(ucp_data_t *data, ucp_context_h context, const void *buffer,
                                 size_t count, const ucp_request_param_t *param, bool is_source);

/* The slow path of ucp_param_classify(). */
const ucp_request_param_t *ucp_param_detect(ucp_context_h context, const ucp_request_param_t *param,
                                            const void *buffer, size_t count,
                                            ucp_request_param_t *copy);

/*
 * For a generic datatype this calls start_pack or start_unpack, and ucp_data_finish() calls finish.
 * After a failure the data is empty.
 */
UCS_INLINE ucs_status_t ucp_data_init(ucp_data_t *data, ucp_context_h context, const void *buffer,
                                      size_t count, const ucp_request_param_t *param,
                                      bool is_source)
{
    ucp_datatype_t datatype = ucp_param_datatype(param);
    if (ucs_unlikely(!ucp_dt_is_contiguous(datatype) || context->memory_types != 0 ||
                     (param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE))) {
        return ucp_data_init_other(data, context, buffer, count, param, is_source);
    }
    ucp_data_init_bytes(data, buffer, ucp_dt_contiguous_length(datatype, count));
    return UCS_OK;
}

/* Makes data of a range of contiguous data. */
static inline void ucp_data_init_part(ucp_data_t *part, const ucp_data_t *whole, size_t offset,
                                      size_t length)
{
    ucp_data_init_bytes(part, UCS_PTR_BYTE_OFFSET(whole->buffer, offset), length);
    if (whole->memory_type != UCS_MEMORY_TYPE_HOST) {
        *part = (ucp_data_t){part->buffer, length, .memory_type = whole->memory_type,
                             .device = whole->device};
    }
}

UCS_INLINE bool ucp_data_is_contiguous(const ucp_data_t *data)
{
    return data->kind == UCP_DATATYPE_CONTIG;
}

/* Whether it is contiguous host memory, which the CPU and every transport can use in place. */
UCS_INLINE bool ucp_data_is_plain(const ucp_data_t *data)
{
    return (data->kind | data->memory_type) == 0;
}

_Static_assert(UCP_DATATYPE_CONTIG == 0 && UCS_MEMORY_TYPE_HOST == 0, "see ucp_data_is_plain()");

void ucp_data_finish_other(ucp_data_t *data);

UCS_INLINE void ucp_data_finish(ucp_data_t *data)
{
    if (ucs_unlikely(!ucp_data_is_plain(data))) {
        ucp_data_finish_other(data);
    }
}

/* Whether packing may give less than is asked: a user's function, or a chunk of device memory. */
UCS_INLINE bool ucp_data_may_pack_less(const ucp_data_t *data)
{
    return data->kind == UCP_DATATYPE_GENERIC || data->memory_type != UCS_MEMORY_TYPE_HOST;
}

/* Whether packing or unpacking this data involves copies in the background; see stage.h. */
UCS_INLINE bool ucp_data_is_staged(const ucp_data_t *data)
{
    return ucs_unlikely(data->memory_type != UCS_MEMORY_TYPE_HOST) && !data->must_wait;
}

UCS_INLINE ucp_batch_t ucp_data_batch(const ucp_data_t *data)
{
    return ucp_data_is_staged(data) ? data->batch : UCP_BATCH_NONE;
}

UCS_INLINE size_t ucp_data_left(const ucp_data_t *data)
{
    return data->length - data->offset;
}

/* The address of the next byte of contiguous data. */
UCS_INLINE void *ucp_data_here(const ucp_data_t *data)
{
    return UCS_PTR_BYTE_OFFSET(data->buffer, data->offset);
}

/* Advances contiguous or IOV data. */
void ucp_data_skip(ucp_data_t *data, size_t length);

/*
 * Packs up to max of the bytes that are left, and returns how many. A failure gives 0. Device data
 * that does not wait needs core/device.h, for this and for unpacking.
 */
size_t ucp_data_pack(ucp_data_t *data, void *dest, size_t max);

ucs_status_t ucp_data_unpack_other(ucp_data_t *data, const void *source, size_t length);

/* The bytes must fit. A transport may have read them straight to their destination already. */
UCS_INLINE ucs_status_t ucp_data_unpack(ucp_data_t *data, const void *source, size_t length)
{
    if (ucs_unlikely(!ucp_data_is_plain(data))) {
        return ucp_data_unpack_other(data, source, length);
    }
    if (ucs_likely(source != ucp_data_here(data))) {
        ucs_copy_small(ucp_data_here(data), source, length);
    }
    data->offset += length;
    return UCS_OK;
}

/* Fills a plain buffer from its start with up to UCS_COPY_SMALL_MAX bytes, making no call. */
UCS_INLINE void ucp_data_fill_small(ucp_data_t *data, const void *source, size_t length)
{
    ucs_copy_small(data->buffer, source, length);
}

/*
 * Lists the next buffers of contiguous or IOV data, up to max_count of them and max_length bytes in
 * all, and advances past them. Returns their count.
 */
size_t ucp_data_take_buffers(ucp_data_t *data, struct iovec *buffers, size_t max_count,
                             size_t max_length);

/*
 * Copies a word with one load and one store. memcpy and ucs_copy_small() may store it twice, and so
 * set a flag again that the target has seen and cleared in between.
 */
UCS_INLINE void ucp_copy_once(void *dest, const void *source, size_t length)
{
    if (ucs_likely(length == sizeof(uint64_t))) {
        memcpy(dest, source, sizeof(uint64_t));
    } else if (length == sizeof(uint32_t)) {
        memcpy(dest, source, sizeof(uint32_t));
    } else if (length == sizeof(uint16_t)) {
        memcpy(dest, source, sizeof(uint16_t));
    } else if (length == sizeof(uint8_t)) {
        memcpy(dest, source, sizeof(uint8_t));
    } else {
        ucs_copy_small(dest, source, length);
    }
}

/* A uct_unpack_callback_t, for a piece of plain data. */
void ucp_data_copy_piece(void *dest, const void *source, size_t length);

/* These copy all of the data to or from host memory that a peer may be polling. */
ucs_status_t ucp_data_copy_to(ucp_data_t *data, void *dest);
ucs_status_t ucp_data_copy_from(ucp_data_t *data, const void *source);

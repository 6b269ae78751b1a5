/* A user's buffer of any datatype, as a run of bytes that is packed or unpacked in order. */
#ifndef UCP_DT_H
#define UCP_DT_H

#include <ucp/api/ucp.h>

#include <ucs/arch/cpu.h>

typedef struct {
    ucp_generic_dt_ops_t ops;
    void *context;
} ucp_dt_generic_t;

typedef struct {
    void *buffer; /* the bytes, the IOV entry at `offset`, or a generic type's state */
    size_t length;
    size_t offset;
    uint8_t kind; /* enum ucp_dt_type */
    union {
        size_t entry_offset;
        const ucp_dt_generic_t *generic;
    };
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
}

ucs_status_t ucp_data_init_other(ucp_data_t *data, const void *buffer, size_t count,
                                 const ucp_request_param_t *param, bool is_source);

/* Starts a generic type, which ucp_data_finish() ends. After a failure the data is empty. */
UCS_INLINE ucs_status_t ucp_data_init(ucp_data_t *data, const void *buffer, size_t count,
                                      const ucp_request_param_t *param, bool is_source)
{
    ucp_datatype_t datatype = ucp_param_datatype(param);
    if (ucs_unlikely(!ucp_dt_is_contiguous(datatype) ||
                     (param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE))) {
        return ucp_data_init_other(data, buffer, count, param, is_source);
    }
    ucp_data_init_bytes(data, buffer, ucp_dt_contiguous_length(datatype, count));
    return UCS_OK;
}

UCS_INLINE void ucp_data_finish(ucp_data_t *data)
{
    if (ucs_unlikely(data->kind == UCP_DATATYPE_GENERIC)) {
        data->generic->ops.finish(data->buffer); /* which may destroy the type */
    }
}

UCS_INLINE bool ucp_data_is_contiguous(const ucp_data_t *data)
{
    return data->kind == UCP_DATATYPE_CONTIG;
}

UCS_INLINE size_t ucp_data_left(const ucp_data_t *data)
{
    return data->length - data->offset;
}

/* For contiguous data. */
UCS_INLINE void *ucp_data_here(const ucp_data_t *data)
{
    return UCS_PTR_BYTE_OFFSET(data->buffer, data->offset);
}

/* Packs up to max of the bytes that are left. Only a generic type may give fewer than it could. */
size_t ucp_data_pack(ucp_data_t *data, void *dest, size_t max);

ucs_status_t ucp_data_unpack_other(ucp_data_t *data, const void *source, size_t length);

/* The bytes must fit. They may have been placed at their destination already. */
UCS_INLINE ucs_status_t ucp_data_unpack(ucp_data_t *data, const void *source, size_t length)
{
    if (ucs_unlikely(!ucp_data_is_contiguous(data))) {
        return ucp_data_unpack_other(data, source, length);
    }
    if (ucs_likely(source != ucp_data_here(data))) {
        ucs_copy_small(ucp_data_here(data), source, length);
    }
    data->offset += length;
    return UCS_OK;
}

#endif

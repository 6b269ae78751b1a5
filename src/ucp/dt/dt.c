#include <ucp/dt/dt.h>

#include <ucs/debug/log.h>

#include <stdlib.h>

/* A generic datatype is a pointer with the class in its low bits, which malloc leaves clear. */
static ucp_dt_generic_t *ucp_dt_generic(ucp_datatype_t datatype)
{
    return (ucp_dt_generic_t *)(datatype & ~(ucp_datatype_t)UCP_DATATYPE_CLASS_MASK);
}

ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype_p)
{
    ucp_dt_generic_t *generic = malloc(sizeof(*generic));
    if (generic == NULL) {
        return ucs_no_memory("a datatype");
    }
    *generic = (ucp_dt_generic_t){*ops, context};
    *datatype_p = (uintptr_t)generic | UCP_DATATYPE_GENERIC;
    return UCS_OK;
}

void ucp_dt_destroy(ucp_datatype_t datatype)
{
    if ((datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC) {
        free(ucp_dt_generic(datatype));
    }
}

ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
    bool has_buffer = attr->field_mask & UCP_DATATYPE_ATTR_FIELD_BUFFER;
    size_t count = attr->field_mask & UCP_DATATYPE_ATTR_FIELD_COUNT ? attr->count : 1;
    ucp_data_t data;

    if (!(attr->field_mask & UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE)) {
        return UCS_OK;
    }
    if (!has_buffer && !ucp_dt_is_contiguous(datatype)) {
        return UCS_ERR_INVALID_PARAM;
    }

    ucs_status_t status =
        ucp_data_init(&data, has_buffer ? attr->buffer : NULL, count, &param, true);
    if (status == UCS_OK) {
        attr->packed_size = data.length;
        ucp_data_finish(&data);
    }
    return status;
}

ucs_status_t ucp_data_init_other(ucp_data_t *data, const void *buffer, size_t count,
                                 const ucp_request_param_t *param, bool is_source)
{
    ucp_datatype_t datatype = ucp_param_datatype(param);

    ucp_data_init_bytes(data, buffer, 0);
    if ((param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) &&
        param->memory_type != UCS_MEMORY_TYPE_HOST &&
        param->memory_type != UCS_MEMORY_TYPE_UNKNOWN) {
        ucs_error("only host memory is supported, and this buffer is of type %d",
                  param->memory_type);
        return UCS_ERR_UNSUPPORTED;
    }

    switch (datatype & UCP_DATATYPE_CLASS_MASK) {
    case UCP_DATATYPE_CONTIG:
        data->length = ucp_dt_contiguous_length(datatype, count);
        break;
    case UCP_DATATYPE_IOV:
        data->entry_offset = 0;
        for (size_t i = 0; i < count; i++) {
            data->length += ((const ucp_dt_iov_t *)buffer)[i].length;
        }
        break;
    case UCP_DATATYPE_GENERIC: {
        const ucp_dt_generic_t *generic = data->generic = ucp_dt_generic(datatype);
        data->buffer = is_source ? generic->ops.start_pack(generic->context, buffer, count)
                                 : generic->ops.start_unpack(generic->context, data->buffer, count);
        data->length = generic->ops.packed_size(data->buffer);
        break;
    }
    default:
        ucs_error("this operation does not take a datatype of class %u",
                  (unsigned)(datatype & UCP_DATATYPE_CLASS_MASK));
        return UCS_ERR_INVALID_PARAM;
    }
    data->kind = datatype & UCP_DATATYPE_CLASS_MASK;
    return UCS_OK;
}

static void ucp_data_walk_iov(ucp_data_t *data, char *bytes, size_t length, bool is_packing)
{
    while (length > 0) {
        ucp_dt_iov_t *entry = data->buffer;
        char *place = UCS_PTR_BYTE_OFFSET(entry->buffer, data->entry_offset);
        size_t piece = ucs_min(length, entry->length - data->entry_offset);

        ucs_copy_small(is_packing ? bytes : place, is_packing ? place : bytes, piece);
        bytes += piece;
        length -= piece;
        data->entry_offset += piece;
        if (data->entry_offset == entry->length) {
            data->buffer = entry + 1;
            data->entry_offset = 0;
        }
    }
}

size_t ucp_data_pack(ucp_data_t *data, void *dest, size_t max)
{
    size_t length = ucs_min(max, ucp_data_left(data));

    if (ucs_likely(ucp_data_is_contiguous(data))) {
        ucs_copy_small(dest, ucp_data_here(data), length);
    } else if (data->kind == UCP_DATATYPE_IOV) {
        ucp_data_walk_iov(data, dest, length, true);
    } else if (length > 0) {
        size_t packed = data->generic->ops.pack(data->buffer, data->offset, dest, length);
        length = packed <= length ? packed : 0;
    }
    data->offset += length;
    return length;
}

ucs_status_t ucp_data_unpack_other(ucp_data_t *data, const void *source, size_t length)
{
    ucs_status_t status = UCS_OK;

    if (data->kind == UCP_DATATYPE_IOV) {
        ucp_data_walk_iov(data, (char *)source, length, false);
    } else if (length > 0) {
        status = data->generic->ops.unpack(data->buffer, data->offset, source, length);
    }
    data->offset += length;
    return status;
}

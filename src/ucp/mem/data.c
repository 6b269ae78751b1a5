#include <ucp/mem/stage.h>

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

/* As in UCX, all entries must have one memory type. */
static ucs_status_t ucp_data_add_buffer(ucp_data_t *data, ucp_context_h context, const void *buffer,
                                        size_t length, const ucp_request_param_t *param)
{
    if (length > 0 && context->memory_types != 0) {
        ucs_memory_type_t type =
            ucp_memory_detect(context, buffer, length, ucp_param_memory_type(param),
                              ucp_param_memh(param), &data->device);
        if (data->length > 0 && type != data->memory_type) {
            ucs_error("the entries of an IOV have different memory types: %s and %s",
                      ucs_memory_type_names[data->memory_type], ucs_memory_type_names[type]);
            return UCS_ERR_INVALID_PARAM;
        }
        data->memory_type = type;
    }
    data->length += length;
    return UCS_OK;
}

static ucs_status_t ucp_data_add_buffers(ucp_data_t *data, ucp_context_h context, size_t count,
                                         const ucp_request_param_t *param)
{
    const bool is_iov = data->kind == UCP_DATATYPE_IOV;
    const ucp_dt_iov_t *entries = data->buffer;
    ucs_status_t status = UCS_OK;

    if (data->kind == UCP_DATATYPE_CONTIG) {
        status =
            ucp_data_add_buffer(data, context, data->buffer,
                                ucp_dt_contiguous_length(ucp_param_datatype(param), count), param);
    }
    for (size_t i = 0; is_iov && i < count && status == UCS_OK; i++) {
        status = ucp_data_add_buffer(data, context, entries[i].buffer, entries[i].length, param);
    }

    status = status ?: ucp_memory_check(context, data->memory_type);
    if (status != UCS_OK) {
        ucp_data_init_bytes(data, NULL, 0);
    }
    return status;
}

ucs_status_t ucp_data_init_other(ucp_data_t *data, ucp_context_h context, const void *buffer,
                                 size_t count, const ucp_request_param_t *param, bool is_source)
{
    const ucp_datatype_t datatype = ucp_param_datatype(param);
    const ucs_memory_type_t hint = ucp_param_memory_type(param);

    *data = (ucp_data_t){(void *)buffer,
                         .must_wait = param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    if (!ucp_memory_is_known(context, hint)) {
        return ucp_memory_check(context, hint);
    }

    switch (datatype & UCP_DATATYPE_CLASS_MASK) {
    case UCP_DATATYPE_CONTIG:
    case UCP_DATATYPE_IOV:
        data->kind = datatype & UCP_DATATYPE_CLASS_MASK;
        return ucp_data_add_buffers(data, context, count, param);
    case UCP_DATATYPE_GENERIC: {
        const ucp_dt_generic_t *generic = data->generic = ucp_dt_generic(datatype);
        data->buffer = is_source ? generic->ops.start_pack(generic->context, buffer, count)
                                 : generic->ops.start_unpack(generic->context, data->buffer, count);
        data->length = generic->ops.packed_size(data->buffer);
        data->kind = UCP_DATATYPE_GENERIC;
        return UCS_OK;
    }
    default:
        ucs_error("this operation does not take a datatype of class %u",
                  (unsigned)(datatype & UCP_DATATYPE_CLASS_MASK));
        return UCS_ERR_INVALID_PARAM;
    }
}

const ucp_request_param_t *ucp_param_detect(ucp_context_h context, const ucp_request_param_t *param,
                                            const void *buffer, size_t count,
                                            ucp_request_param_t *copy)
{
    const ucp_datatype_t datatype = ucp_param_datatype(param);

    if (!ucp_dt_is_contiguous(datatype) ||
        !ucp_memory_is_known(context, ucp_param_memory_type(param))) {
        return param;
    }

    /* A program that was built with older headers has a shorter struct. */
    memcpy(copy, param, offsetof(ucp_request_param_t, memh));
    copy->memh = ucp_param_memh(param);
    copy->memory_type =
        ucp_memory_type_of(context, buffer, ucp_dt_contiguous_length(datatype, count), param);
    copy->op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    return copy;
}

void ucp_data_finish_other(ucp_data_t *data)
{
    if (data->kind == UCP_DATATYPE_GENERIC) {
        data->generic->ops.finish(data->buffer); /* which may destroy the type */
    } else {
        ucp_stage_free(data);
    }
}

ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr)
{
    static ucp_context_t host_only; /* the size does not depend on the memory type */
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
    const void *buffer = UCP_PARAM(attr, UCP_DATATYPE_ATTR_FIELD_BUFFER, buffer, NULL);
    size_t count = UCP_PARAM(attr, UCP_DATATYPE_ATTR_FIELD_COUNT, count, 1);
    ucp_data_t data;

    if (!(attr->field_mask & UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE)) {
        return UCS_OK;
    }
    if (!(attr->field_mask & UCP_DATATYPE_ATTR_FIELD_BUFFER) && !ucp_dt_is_contiguous(datatype)) {
        return UCS_ERR_INVALID_PARAM;
    }

    ucs_status_t status = ucp_data_init(&data, &host_only, buffer, count, &param, true);
    if (status == UCS_OK) {
        attr->packed_size = data.length;
        ucp_data_finish(&data);
    }
    return status;
}

/* Advances contiguous or IOV data past its next piece of up to max bytes, which may be empty. */
UCS_INLINE struct iovec ucp_data_take_piece(ucp_data_t *data, size_t max)
{
    if (ucp_data_is_contiguous(data)) {
        data->offset += max;
        return (struct iovec){(char *)ucp_data_here(data) - max, max};
    }

    ucp_dt_iov_t *entry = data->buffer;
    struct iovec piece = {UCS_PTR_BYTE_OFFSET(entry->buffer, data->entry_offset),
                          ucs_min(max, entry->length - data->entry_offset)};
    data->offset += piece.iov_len;
    data->entry_offset += piece.iov_len;
    if (data->entry_offset == entry->length) {
        data->buffer = entry + 1;
        data->entry_offset = 0;
    }
    return piece;
}

size_t ucp_data_take_buffers(ucp_data_t *data, struct iovec *buffers, size_t max_count,
                             size_t max_length)
{
    size_t end = data->offset + ucs_min(ucp_data_left(data), max_length), count = 0;

    while (data->offset < end && count < max_count) {
        buffers[count] = ucp_data_take_piece(data, end - data->offset);
        count += buffers[count].iov_len > 0;
    }
    return count;
}

void ucp_data_skip(ucp_data_t *data, size_t length)
{
    while (length > 0) {
        length -= ucp_data_take_piece(data, length).iov_len;
    }
}

/* Copies the next bytes of contiguous or IOV data. After a failure the data has not advanced. */
static ucs_status_t ucp_data_walk(ucp_data_t *data, char *host, size_t length, bool is_out)
{
    ucp_data_t next = *data;
    ucs_status_t status;

    while (length > 0) {
        struct iovec piece = ucp_data_take_piece(&next, length);
        if (data->memory_type == UCS_MEMORY_TYPE_HOST || piece.iov_len == 0) {
            ucs_copy_small(is_out ? host : piece.iov_base, is_out ? piece.iov_base : host,
                           piece.iov_len);
        } else if ((status = uct_ext_accel(data->memory_type)
                                 ->copy_now(piece.iov_base, host, piece.iov_len, is_out)) !=
                   UCS_OK) {
            return status;
        }
        host += piece.iov_len;
        length -= piece.iov_len;
    }
    *data = next;
    return UCS_OK;
}

size_t ucp_data_pack(ucp_data_t *data, void *dest, size_t max)
{
    size_t length = ucs_min(max, ucp_data_left(data));

    if (ucs_likely(ucp_data_is_plain(data))) {
        ucs_copy_small(dest, ucp_data_here(data), length);
    } else if (ucp_data_is_staged(data)) {
        return length > 0 ? ucp_stage_pack(data, dest, length) : 0;
    } else if (data->kind != UCP_DATATYPE_GENERIC) {
        return ucp_data_walk(data, dest, length, true) == UCS_OK ? length : 0;
    } else if (length > 0) {
        size_t packed = data->generic->ops.pack(data->buffer, data->offset, dest, length);
        length = packed <= length ? packed : 0;
    }
    data->offset += length;
    return length;
}

ucs_status_t ucp_data_unpack_other(ucp_data_t *data, const void *source, size_t length)
{
    if (data->kind != UCP_DATATYPE_GENERIC) {
        return ucp_data_walk(data, (char *)source, length, false);
    }

    ucs_status_t status =
        length > 0 ? data->generic->ops.unpack(data->buffer, data->offset, source, length) : UCS_OK;
    data->offset += length;
    return status;
}

void ucp_data_copy_piece(void *dest, const void *source, size_t length)
{
    memcpy(dest, source, length);
}

ucs_status_t ucp_data_copy_to(ucp_data_t *data, void *dest)
{
    if (ucp_data_is_plain(data)) {
        ucp_copy_once(dest, data->buffer, data->length);
        return UCS_OK;
    }

    /* Packing may store a word twice, so a word is packed here first. */
    uint64_t word = 0;
    char *packed = data->length <= sizeof(word) ? (char *)&word : dest;
    while (ucp_data_left(data) > 0) {
        if (ucp_data_pack(data, packed + data->offset, ucp_data_left(data)) == 0) {
            return UCS_ERR_IO_ERROR;
        }
    }
    if (packed != dest) {
        ucp_copy_once(dest, &word, data->length);
    }
    return UCS_OK;
}

ucs_status_t ucp_data_copy_from(ucp_data_t *data, const void *source)
{
    if (ucp_data_is_plain(data)) {
        ucp_copy_once(data->buffer, source, data->length);
        return UCS_OK;
    }
    return ucp_data_unpack_other(data, source, data->length);
}

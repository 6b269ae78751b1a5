#include <ucp/mem/data.h>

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

ucs_memory_type_t ucp_memory_detect(ucp_context_h context, const void *buffer, size_t length,
                                    ucs_sys_device_t *device_p)
{
    unsigned type;

    ucs_for_each_bit (type, length > 0 ? context->memory_types : 0) {
        if (uct_ext_memory_ops(type)->detect(buffer, length, device_p)) {
            return type;
        }
    }
    return UCS_MEMORY_TYPE_HOST;
}

ucs_status_t ucp_memory_classify(ucp_context_h context, const void *buffer, size_t length,
                                 ucs_memory_type_t hint, uint8_t *type_p,
                                 ucs_sys_device_t *device_p)
{
    if (hint != UCS_MEMORY_TYPE_HOST && hint != UCS_MEMORY_TYPE_UNKNOWN &&
        ((unsigned)hint > UCS_MEMORY_TYPE_LAST || !(context->memory_types & UCS_BIT(hint)))) {
        ucs_error("this buffer is of memory type %d, which this context does not support", hint);
        return UCS_ERR_UNSUPPORTED;
    }

    /* Only detection finds the device, and programs give device hints for host buffers too. */
    *type_p =
        hint == UCS_MEMORY_TYPE_HOST ? hint : ucp_memory_detect(context, buffer, length, device_p);
    return UCS_OK;
}

/* Copies a buffer of this type out to host memory, or in from there. Logs a failure. */
static ucs_status_t ucp_memory_copy(ucs_memory_type_t type, void *buffer, void *host, size_t length,
                                    bool is_out)
{
    if (type == UCS_MEMORY_TYPE_HOST || length == 0) {
        ucs_copy_small(is_out ? host : buffer, is_out ? buffer : host, length);
        return UCS_OK;
    }

    const uct_memory_ops_t *ops = uct_ext_memory_ops(type);
    ucs_status_t status =
        is_out ? ops->copy_out(host, buffer, length) : ops->copy_in(buffer, host, length);
    if (status != UCS_OK) {
        ucs_error("cannot copy %zu bytes %s %s memory at %p: %s", length, is_out ? "from" : "to",
                  ucs_memory_type_names[type], buffer, ucs_status_string(status));
    }
    return status;
}

ucs_status_t ucp_memory_read(ucp_context_h context, void *host_dest, const void *source,
                             size_t length)
{
    ucs_sys_device_t device;
    return ucp_memory_copy(ucp_memory_detect(context, source, length, &device), (void *)source,
                           host_dest, length, true);
}

/* As in UCX, all entries must have one memory type. */
static ucs_status_t ucp_data_init_iov(ucp_data_t *data, ucp_context_h context, size_t count,
                                      ucs_memory_type_t hint)
{
    const ucp_dt_iov_t *entries = data->buffer;

    data->entry_offset = 0;
    for (size_t i = 0; i < count; i++) {
        if (entries[i].length > 0 && context->memory_types != 0) {
            uint8_t before = data->memory_type;
            ucp_memory_classify(context, entries[i].buffer, entries[i].length, hint,
                                &data->memory_type, &data->device);
            if (data->length > 0 && data->memory_type != before) {
                ucs_error("entry %zu of an IOV has another memory type than those before it", i);
                ucp_data_init_bytes(data, NULL, 0);
                return UCS_ERR_INVALID_PARAM;
            }
        }
        data->length += entries[i].length;
    }
    data->kind = UCP_DATATYPE_IOV;
    return UCS_OK;
}

ucs_status_t ucp_data_init_other(ucp_data_t *data, ucp_context_h context, const void *buffer,
                                 size_t count, const ucp_request_param_t *param, bool is_source)
{
    ucp_datatype_t datatype = ucp_param_datatype(param);
    size_t length = ucp_dt_is_contiguous(datatype) ? ucp_dt_contiguous_length(datatype, count) : 0;
    ucs_memory_type_t hint = param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE
                                 ? param->memory_type
                                 : UCS_MEMORY_TYPE_UNKNOWN;

    ucp_data_init_bytes(data, buffer, 0);
    ucs_status_t status =
        ucp_memory_classify(context, buffer, length, hint, &data->memory_type, &data->device);
    if (status != UCS_OK) {
        return status;
    }

    switch (datatype & UCP_DATATYPE_CLASS_MASK) {
    case UCP_DATATYPE_CONTIG:
        data->length = length;
        return UCS_OK;
    case UCP_DATATYPE_IOV:
        return ucp_data_init_iov(data, context, count, hint);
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

/* Copies the next bytes of contiguous or IOV data. After a failure the data has not advanced. */
static ucs_status_t ucp_data_walk(ucp_data_t *data, char *host, size_t length, bool is_out)
{
    ucp_data_t next = *data;

    while (length > 0) {
        struct iovec piece = ucp_data_take_piece(&next, length);
        ucs_status_t status =
            ucp_memory_copy(data->memory_type, piece.iov_base, host, piece.iov_len, is_out);
        if (status != UCS_OK) {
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

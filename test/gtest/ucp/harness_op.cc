/* The operations of harness.h. */
#include "foreign.h"

#include <algorithm>
#include <utility>

/* The operation whose starting call this thread is inside. */
static thread_local const Op *starting;

Data::Data(const void *buffer, size_t count, ucp_datatype_t type)
    : buffer(const_cast<void *>(buffer)), count(count), type(type)
{
}

Data::Data(const Bytes &bytes) : Data(bytes.data(), bytes.size(), 0)
{
}

void PutList::add(const void *buffer, size_t length, uint64_t address, ucp_rkey_h key)
{
    buffers.push_back(const_cast<void *>(buffer));
    lengths.push_back(length);
    addresses.push_back(address);
    keys.push_back(key);
}

Op::Op()
{
    memset(&param, JUNK, sizeof(param));
    param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    param.user_data = this;
}

Op &Op::attr(uint32_t op_attr_flags)
{
    param.op_attr_mask |= op_attr_flags;
    return *this;
}

Op &Op::flags(uint32_t flags)
{
    param.flags = flags;
    return attr(UCP_OP_ATTR_FIELD_FLAGS);
}

Op &Op::memh(ucp_mem_h memh)
{
    param.memh = memh;
    return attr(UCP_OP_ATTR_FIELD_MEMH);
}

Op &Op::in(void *user_request)
{
    param.request = user_request;
    return attr(UCP_OP_ATTR_FIELD_REQUEST);
}

Op &Op::then(std::function<void()> action)
{
    this->action = std::move(action);
    return *this;
}

/* A test that gives a memory handle has its own reason for the buffer that it has chosen. */
bool Op::begin_staging(Sides side)
{
    if (!is_foreign(side) || staging != nullptr || (param.op_attr_mask & UCP_OP_ATTR_FIELD_MEMH)) {
        return false;
    }
    staging = std::make_shared<Staging>(side);
    return true;
}

Data Op::staged(Sides side, const Node &node, const Data &data, bool is_written)
{
    if (!begin_staging(side)) {
        return data;
    }
    const Data moved = staging->add(data, is_written);
    staging->add_hint(node.context, param);
    return moved;
}

Data Op::staged(Sides side, ucp_ep_h ep, const Data &data, bool is_written)
{
    return is_foreign(side) ? staged(side, owner_of(ep), data, is_written) : data;
}

void Op::end_staging()
{
    if (staging != nullptr) {
        std::exchange(staging, nullptr)->finish(status);
    }
}

const ucp_request_param_t *Op::prepare(Kind kind, ucp_datatype_t type)
{
    this->kind = kind;
    starting = this;
    if (type != 0) {
        attr(UCP_OP_ATTR_FIELD_DATATYPE).param.datatype = type;
    }
    if (kind == TAG_RECV) {
        attr(UCP_OP_ATTR_FIELD_RECV_INFO).param.recv_info.tag_info = &info;
        param.cb.recv = [](void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                           void *op) {
            static_cast<Op *>(op)->info = *info;
            static_cast<Op *>(op)->called_back(request, status);
        };
    } else if (kind == LENGTH_RECV) {
        param.cb.recv_am = [](void *request, ucs_status_t status, size_t length, void *op) {
            static_cast<Op *>(op)->info.length = length;
            static_cast<Op *>(op)->called_back(request, status);
        };
    } else {
        param.cb.send = [](void *request, ucs_status_t status, void *op) {
            static_cast<Op *>(op)->called_back(request, status);
        };
    }
    return &param;
}

void Op::called_back(void *request, ucs_status_t status)
{
    if (kind == SEND && starting == this && !(param.op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL)) {
        fail("a send called back before its caller had the request", {});
    }
    callback_request = request;
    this->status = status;
    end_staging();
    if (action) {
        action();
    }
    callbacks++;
}

Op &Op::started(ucs_status_ptr_t result)
{
    starting = nullptr;
    if (UCS_PTR_IS_PTR(result)) {
        request = result;
        return *this;
    }
    status = UCS_PTR_STATUS(result);
    end_staging();
    if (callbacks != 0) {
        fail("an operation both called back and returned a status", {});
    }
    if (status == UCS_OK && (param.op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL)) {
        fail("NO_IMM_CMPL gave no request", {});
    }
    return *this;
}

Op &Op::send(ucp_ep_h ep, Data data, ucp_tag_t tag)
{
    data = staged(ORIGIN, ep, data, false);
    return started(ucp_tag_send_nbx(ep, data.buffer, data.count, tag, prepare(SEND, data.type)));
}

Op &Op::send_sync(ucp_ep_h ep, Data data, ucp_tag_t tag)
{
    data = staged(ORIGIN, ep, data, false);
    prepare(SEND, data.type);
    return started(ucp_tag_send_sync_nbx(ep, data.buffer, data.count, tag, &param));
}

Op &Op::recv(const Node &node, Data data, ucp_tag_t tag, ucp_tag_t mask)
{
    data = staged(TARGET, node, data, true);
    prepare(TAG_RECV, data.type);
    return started(ucp_tag_recv_nbx(node.worker, data.buffer, data.count, tag, mask, &param));
}

Op &Op::recv_probed(const Node &node, Data data, ucp_tag_message_h message)
{
    data = staged(TARGET, node, data, true);
    prepare(TAG_RECV, data.type);
    return started(ucp_tag_msg_recv_nbx(node.worker, data.buffer, data.count, message, &param));
}

Op &Op::am_send(ucp_ep_h ep, unsigned id, const Bytes &header, Data data)
{
    data = staged(ORIGIN, ep, data, false);
    prepare(SEND, data.type);
    return started(
        ucp_am_send_nbx(ep, id, header.data(), header.size(), data.buffer, data.count, &param));
}

Op &Op::am_recv(const Node &node, void *descriptor, Data data)
{
    data = staged(TARGET, node, data, true);
    prepare(LENGTH_RECV, data.type);
    attr(UCP_OP_ATTR_FIELD_RECV_INFO).param.recv_info.length = &info.length;
    return started(ucp_am_recv_data_nbx(node.worker, descriptor, data.buffer, data.count, &param));
}

Op &Op::stream_send(ucp_ep_h ep, Data data)
{
    data = staged(ORIGIN, ep, data, false);
    return started(ucp_stream_send_nbx(ep, data.buffer, data.count, prepare(SEND, data.type)));
}

Op &Op::stream_recv(ucp_ep_h ep, Data data)
{
    data = staged(TARGET, ep, data, true);
    prepare(LENGTH_RECV, data.type);
    return started(ucp_stream_recv_nbx(ep, data.buffer, data.count, &info.length, &param));
}

Op &Op::put(ucp_ep_h ep, Data data, uint64_t address, ucp_rkey_h key)
{
    data = staged(ORIGIN, ep, data, false);
    prepare(SEND, data.type);
    return started(ucp_put_nbx(ep, data.buffer, data.count, address, key, &param));
}

Op &Op::put(ucp_ep_h ep, Data data, uint64_t address, ucp_rkey_h key, const ucpx_signal_t *signal)
{
    data = staged(ORIGIN, ep, data, false);
    prepare(SEND, data.type);
    return started(ucpx_put_signal_nbx(ep, data.buffer, data.count, address, key, signal, &param));
}

Op &Op::put_list(ucp_ep_h ep, PutList &list, const ucpx_signal_t *signal)
{
    auto local =
        masked<ucp_dt_local_sgl_t>(UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS);
    local.buffers = list.buffers.data();
    if (begin_staging(ORIGIN)) {
        for (size_t i = 0; i < list.buffers.size(); i++) {
            staging->list.push_back(staging->add(list.buffers[i], list.lengths[i], false));
        }
        staging->add_hint(nullptr, param);
        local.buffers = staging->list.data();
    }
    local.lengths = list.lengths.data();
    auto remote = masked<ucp_dt_remote_sgl_t>(UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS |
                                              UCP_DT_REMOTE_SGL_FIELD_RKEYS);
    remote.remote_addrs = list.addresses.data();
    remote.rkeys = list.keys.data();
    attr(UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE);
    param.remote_datatype = ucp_dt_make_sgl();
    param.remote = &remote;

    Data data(&local, list.buffers.size(), ucp_dt_make_sgl());
    if (signal != nullptr) {
        put(ep, data, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, signal);
    } else {
        put(ep, data, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID);
    }
    param.remote = nullptr;
    return *this;
}

Op &Op::get(ucp_ep_h ep, Data data, uint64_t address, ucp_rkey_h key)
{
    data = staged(ORIGIN, ep, data, true);
    prepare(SEND, data.type);
    return started(ucp_get_nbx(ep, data.buffer, data.count, address, key, &param));
}

Op &Op::atomic(ucp_ep_h ep, ucp_atomic_op_t opcode, size_t width, const void *operand, void *reply,
               uint64_t address, ucp_rkey_h key)
{
    if (begin_staging(ORIGIN)) {
        operand = staging->add(operand, width, false);
        reply = staging->add(reply, width, true);
        staging->add_hint(nullptr, param);
    }
    if (reply != nullptr) {
        attr(UCP_OP_ATTR_FIELD_REPLY_BUFFER).param.reply_buffer = reply;
    }
    prepare(SEND, ucp_dt_make_contig(width));
    return started(ucp_atomic_op_nbx(ep, opcode, operand, 1, address, key, &param));
}

Op &Op::flush(ucp_ep_h ep)
{
    return started(ucp_ep_flush_nbx(ep, prepare(CONTROL)));
}

Op &Op::flush(const Node &node)
{
    return started(ucp_worker_flush_nbx(node.worker, prepare(CONTROL)));
}

Op &Op::close(Node &node, ucp_ep_h ep)
{
    return started(ucp_ep_close_nbx(node.disown(ep), prepare(CONTROL)));
}

bool Op::done() const
{
    return request == nullptr ||
           (callbacks != 0 && ucp_request_check_status(request) != UCS_INPROGRESS);
}

ucs_status_t Op::wait(Where at)
{
    if (request != nullptr) {
        until([this] { return done(); }, at);
        require(callbacks == 1, "a request calls back once", at);
        require(callback_request == request, "a callback is given its own request", at);
        expect_status(status, ucp_request_check_status(request), at);
        if (!(param.op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST)) {
            ucp_request_free(request);
        }
        request = nullptr;
    }
    return status;
}

Op &Op::finish(ucs_status_t expected, Where at)
{
    if (wait(at) != expected) {
        give_up(mismatch(expected, status), at);
    }
    return *this;
}

ucs_status_t wait_for(ucs_status_ptr_t result, Where at)
{
    ucs_status_t status = UCS_PTR_STATUS(result);
    if (UCS_PTR_IS_PTR(result)) {
        until([&] { return (status = ucp_request_check_status(result)) != UCS_INPROGRESS; }, at);
        ucp_request_free(result);
    }
    return status;
}

void finish_all(std::deque<Op> &ops, Where at)
{
    for (Op &op : ops) {
        op.finish(UCS_OK, at);
    }
}

ucp_tag_message_h probe(const Node &node, ucp_tag_t tag, bool remove, Where at)
{
    ucp_tag_message_h message = nullptr;
    ucp_tag_recv_info_t info;
    until([&] { return (message = ucp_tag_probe_nb(node.worker, tag, EXACT, remove, &info)); }, at);
    return message;
}

void transfer(ucp_ep_h ep, const Node &receiver, size_t size, Where at)
{
    constexpr ucp_tag_t OWN_TAG = 0x7472616e73666572;
    Bytes sent = pattern(size, size), got = blank(size);
    Op recv;
    recv.recv(receiver, got, OWN_TAG);
    Op().send(ep, sent, OWN_TAG).finish(UCS_OK, at);
    recv.finish(UCS_OK, at);
    same(sent, got, at);
}

void Legacy::on_send(void *request, ucs_status_t status)
{
    calls.emplace_back(request, status);
}

void Legacy::on_tag(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    Legacy::info = *info;
    on_send(request, status);
}

void Legacy::on_stream(void *request, ucs_status_t status, size_t length)
{
    info.length = length;
    on_send(request, status);
}

void Legacy::finish(ucs_status_ptr_t result, Where at)
{
    ok(wait_for(result, at), at);
    auto rest = std::remove(calls.begin(), calls.end(), std::make_pair(result, UCS_OK));
    require(calls.end() - rest == (result != nullptr), "only a request calls back, once", at);
    calls.erase(rest, calls.end());
}

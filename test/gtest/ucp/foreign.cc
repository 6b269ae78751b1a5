/* The memory type of foreign.h, and the harness's variants that use it. */
#include "foreign.h"

#include <map>
#include <mutex>
#include <set>
#include <sys/mman.h>
#include <ucs/debug/log_def.h>
#include <uct/ext.h>
#include <unistd.h>

namespace
{
/* The pages of all foreign buffers. A buffer takes a block whose size is a power of two. */
struct Arena {
    static constexpr size_t SIZE = 2048 * MiB;

    Arena()
    {
        const int fd = memfd_create("foreign", MFD_CLOEXEC);
        require(ftruncate(fd, SIZE) == 0, "foreign memory can be made");
        addresses = static_cast<uint8_t *>(mmap(nullptr, SIZE, PROT_NONE, MAP_SHARED, fd, 0));
        views =
            static_cast<uint8_t *>(mmap(nullptr, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
        close(fd);
        require(addresses != MAP_FAILED && views != MAP_FAILED, "foreign memory can be mapped");
    }

    static size_t block_size(size_t size)
    {
        size_t block = 64;
        while (block < size) {
            block *= 2;
        }
        return block;
    }

    uint8_t *addresses, *views;
    std::mutex lock; /* of the rest */
    size_t used = 0;
    std::map<size_t, std::vector<size_t>> free_offsets; /* by the size of the block */
    std::map<const uint8_t *, const ForeignBuffer *, std::greater<>> live;
};
} // namespace

static Arena &arena()
{
    static auto *one = new Arena; /* a failed test's buffers may outlive main() */
    return *one;
}

static bool is_in_arena(const void *buffer)
{
    return reinterpret_cast<uintptr_t>(buffer) - reinterpret_cast<uintptr_t>(arena().addresses) <
           Arena::SIZE;
}

/* Returns NULL if a copy of this range must fail. */
static uint8_t *view_of(const void *address, size_t length)
{
    const auto *start = static_cast<const uint8_t *>(address);
    const std::lock_guard guard(arena().lock);
    const auto found = arena().live.lower_bound(start);

    if (found == arena().live.end() || start - found->first + length > found->second->size) {
        ADD_FAILURE() << "a copy of " << length << " bytes lies outside every live foreign buffer";
        return nullptr;
    }
    const size_t offset = start - found->first, broken = found->second->broken_byte;
    return broken >= offset && broken < offset + length ? nullptr : found->second->view + offset;
}

static ucs_status_t copy(void *dest, const void *source, size_t length)
{
    dest = is_in_arena(dest) ? view_of(dest, length) : dest;
    source = is_in_arena(source) ? view_of(source, length) : source;
    if (dest == nullptr || source == nullptr) {
        ucs_error("cannot copy %zu bytes of foreign memory", length);
        return UCS_ERR_IO_ERROR;
    }
    memcpy(dest, source, length);
    return UCS_OK;
}

/* A copy is made as late as it may be: when a mark behind it is asked for the second time. */
struct uct_accel_queue {
    struct Copy {
        void *dest; /* NULL for a mark */
        const void *source;
        size_t length;
    };

    /* Makes the copies before the first mark, and returns the first error. */
    ucs_status_t run()
    {
        for (; !copies.empty() && copies.front().dest != nullptr; copies.pop_front()) {
            const ucs_status_t result =
                copy(copies.front().dest, copies.front().source, copies.front().length);
            status = status != UCS_OK ? status : result;
        }
        return status;
    }

    std::deque<Copy> copies;
    ucs_status_t status = UCS_OK;
    bool was_asked = false;
};

static std::mutex queues_lock; /* of them all */
static std::set<uct_accel_queue *> queues;

static ucs_status_t take_mark(uct_accel_queue *queue, bool must_wait)
{
    const std::lock_guard guard(queues_lock);
    if (!must_wait && !std::exchange(queue->was_asked, true)) {
        return UCS_INPROGRESS;
    }
    queue->run();
    queue->copies.pop_front();
    queue->was_asked = false;
    return std::exchange(queue->status, UCS_OK);
}

static void wait_for_all()
{
    const std::lock_guard guard(queues_lock);
    for (uct_accel_queue *queue : queues) {
        size_t marks = 0;
        for (; queue->run(), !queue->copies.empty(); marks++) {
            queue->copies.pop_front();
        }
        queue->copies.resize(marks);
    }
}

static uct_accel_t make_accel()
{
    uct_accel_t accel = {};
    accel.name = "foreign";
    accel.copy_name = "foreign_copy";
    accel.memory_types = UCS_BIT(FOREIGN);
    accel.costs = {2e-6, 6e-6, 24e9, 200e9};
    accel.open = accel.close = [] {};
    accel.count_devices = [] { return 1U; };
    accel.detect = [](const void *buffer, ucs_sys_device_t *device) {
        *device = UCS_SYS_DEVICE_ID_UNKNOWN;
        return is_in_arena(buffer) ? FOREIGN : UCS_MEMORY_TYPE_HOST;
    };
    accel.allocate = [](ucs_memory_type_t, size_t, void **) { return UCS_ERR_UNSUPPORTED; };
    accel.copy_now = [](void *buffer, void *host, size_t length, bool is_to_host) {
        return is_to_host ? copy(host, buffer, length) : copy(buffer, host, length);
    };
    accel.wait_for_all = wait_for_all;
    accel.queue_id = [](const void *, uint64_t *id) {
        *id = 0;
        return UCS_OK;
    };
    accel.queue_open = [](const void *, void *, size_t, uct_accel_queue **queue) {
        const std::lock_guard guard(queues_lock);
        queues.insert(*queue = new uct_accel_queue);
        return UCS_OK;
    };
    accel.queue_close = [](uct_accel_queue *queue) {
        const std::lock_guard guard(queues_lock);
        EXPECT_TRUE(queue->copies.empty());
        queues.erase(queue);
        delete queue;
    };
    accel.queue_is_lost = [](uct_accel_queue *) { return false; };
    accel.post_copy = [](uct_accel_queue *queue, void *dest, const void *source, size_t length) {
        const std::lock_guard guard(queues_lock);
        queue->copies.push_back({dest, source, length});
        return UCS_OK;
    };
    accel.post_mark = [](uct_accel_queue *queue) {
        const std::lock_guard guard(queues_lock);
        queue->copies.emplace_back();
        return true;
    };
    accel.take_mark = take_mark;
    accel.post_wakeup = [](uct_accel_queue *, int) { return false; };
    return accel;
}

static bool wants_foreign_memory()
{
    return getenv("TEST_FOREIGN_MEMORY") != nullptr || wants_gpu_memory();
}

bool has_foreign_memory()
{
    static const uct_accel_t accel = make_accel();

    if (wants_gpu_memory()) {
        return has_gpu_memory();
    }
    if (!wants_foreign_memory() || uct_ext_accel_add == nullptr) {
        return false;
    }
    ok(uct_ext_accel_add(&accel));
    return true;
}

std::string foreign_tls()
{
    return !has_foreign_memory() ? ""
           : wants_gpu_memory()  ? std::string(",") + gpu_transports()
                                 : ",foreign";
}

Transports foreign(const Transports &transports, const std::vector<Sides> &sides)
{
    static const char *const suffixes[] = {"_foreign_neither", "_foreign_origin", "_foreign_target",
                                           "_foreign_both"};
    Transports list;
    for (Sides each : wants_foreign_memory() ? sides : std::vector<Sides>()) {
        for (Transport transport : transports) {
            transport.label += suffixes[each];
            transport.foreign_sides = each;
            list.push_back(transport);
        }
    }
    return list;
}

Transports foreign_transports()
{
    return foreign(every_transport()) + foreign(two_rails({"tcp", "rc_mlx5"}), {ORIGIN, TARGET});
}

ForeignBuffer::ForeignBuffer(const void *contents, size_t size, Sides side) : size(size)
{
    if (wants_gpu_memory()) {
        address = cuda.emplace(gpu_kind_of(side), size).address;
        write(0, contents, size);
        return;
    }
    const std::lock_guard guard(arena().lock);
    const size_t block = Arena::block_size(size);
    std::vector<size_t> &offsets = arena().free_offsets[block];

    if (offsets.empty()) {
        require(block <= Arena::SIZE - arena().used, "there is foreign memory left");
        offsets.push_back(arena().used);
        arena().used += block;
    }
    address = arena().addresses + offsets.back();
    view = arena().views + offsets.back();
    offsets.pop_back();
    arena().live[address] = this;
    write(0, contents, size);
}

ForeignBuffer::ForeignBuffer(const Bytes &contents)
    : ForeignBuffer(contents.data(), contents.size())
{
}

ForeignBuffer::~ForeignBuffer()
{
    if (cuda) {
        return;
    }
    const std::lock_guard guard(arena().lock);
    arena().live.erase(address);
    arena().free_offsets[Arena::block_size(size)].push_back(address - arena().addresses);
}

Data ForeignBuffer::data() const
{
    return {address, size, 0};
}

ucs_memory_type_t ForeignBuffer::type() const
{
    return cuda ? memory_type_of(cuda->kind) : FOREIGN;
}

Bytes ForeignBuffer::read() const
{
    Bytes bytes(size);
    read(0, bytes.data(), size);
    return bytes;
}

void ForeignBuffer::read(size_t offset, void *bytes, size_t length) const
{
    if (cuda) {
        gpu_read(&*cuda, offset, bytes, length);
    } else {
        std::copy_n(view + offset, length, static_cast<uint8_t *>(bytes));
    }
}

void ForeignBuffer::write(size_t offset, const void *bytes, size_t length) const
{
    if (cuda) {
        gpu_write(&*cuda, offset, bytes, length);
    } else {
        std::copy_n(static_cast<const uint8_t *>(bytes), length, view + offset);
    }
}

Staging::Staging(Sides side) : side(side)
{
}

void *Staging::add(const void *buffer, size_t size, bool is_written)
{
    if (buffer == nullptr) {
        return nullptr;
    }
    const ForeignBuffer &staged = buffers.emplace_back(buffer, size, side);
    if (is_written) {
        written.emplace_back(const_cast<void *>(buffer), &staged);
    }
    return staged.address;
}

Data Staging::add(const Data &data, bool is_written)
{
    if ((data.type & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_CONTIG) {
        const size_t element = data.type != 0 ? data.type >> UCP_DATATYPE_SHIFT : 1;
        return {add(data.buffer, data.count * element, is_written), data.count, data.type};
    }
    if (data.type != ucp_dt_make_iov()) {
        return data;
    }
    const auto *entries = static_cast<const ucp_dt_iov_t *>(data.buffer);
    for (size_t i = 0; i < data.count; i++) {
        iov.push_back({add(entries[i].buffer, entries[i].length, is_written), entries[i].length});
    }
    return {iov.data(), iov.size(), data.type};
}

void Staging::add_hint(ucp_context_h context, ucp_request_param_t &param)
{
    static std::atomic<unsigned> turns;
    const unsigned turn = turns++ % 3;

    if (turn == 1 && !buffers.empty()) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        param.memory_type = buffers[0].type();
    } else if (turn == 2 && buffers.size() == 1 && context != nullptr) {
        const ucp_mem_map_params_t params = map_params(buffers[0].address, buffers[0].size);
        ok(ucp_mem_map(context, &params, &memh));
        this->context = context;
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        param.memh = memh;
    }
}

void Staging::finish(ucs_status_t status)
{
    /* A test may give a receive that it will cancel the same buffer as another. */
    if (status != UCS_ERR_CANCELED) {
        for (const auto &[host, staged] : written) {
            staged->read(0, host, staged->size);
        }
    }
    if (memh != nullptr) {
        expect_status(UCS_OK, ucp_mem_unmap(context, memh));
    }
    buffers.clear();
}

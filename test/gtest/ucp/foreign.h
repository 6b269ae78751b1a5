/*
 * Foreign memory: a made-up memory type that, like a GPU's, the CPU cannot load from or store to.
 * Its addresses are mapped PROT_NONE, and its copy functions use a second mapping of the same
 * pages. So the library crashes if it touches such a buffer in any other manner.
 *
 * A memory type stays for the life of the process, and makes every context detect every buffer. It
 * is therefore added, and its cases exist, only if TEST_FOREIGN_MEMORY is set.
 *
 * With TEST_GPU_MEMORY, the same cases run on CUDA memory instead; see gpu_memory.h.
 */
#pragma once

#include "gpu_memory.h"

constexpr ucs_memory_type_t FOREIGN = UCS_MEMORY_TYPE_ROCM; /* which no module has */

/* Adds the type at the first call, if that is wanted and the library can do so. */
bool has_foreign_memory();

/* What UCX_TLS must list for the foreign memory, behind a comma; empty if there is none. */
std::string foreign_tls();

/* The sides on which the harness now moves buffers to foreign memory. */
inline Sides foreign_sides = NEITHER;

inline bool is_foreign(Sides side)
{
    return (foreign_sides & side) != 0;
}

class ForeignBuffer
{
public:
    /* The side chooses the kind of CUDA memory. */
    ForeignBuffer(const void *contents, size_t size, Sides side = ORIGIN);
    explicit ForeignBuffer(const Bytes &contents);
    ForeignBuffer(const ForeignBuffer &) = delete;
    ~ForeignBuffer();
    Data data() const;
    ucs_memory_type_t type() const;
    Bytes read() const;
    void read(size_t offset, void *bytes, size_t length) const;
    void write(size_t offset, const void *bytes, size_t length) const;

    const size_t size;
    uint8_t *address;

    /* CUDA memory has neither of these. */
    uint8_t *view = nullptr;       /* the same bytes, for the test */
    size_t broken_byte = SIZE_MAX; /* every copy that includes this offset fails */

private:
    std::optional<GpuBuffer> cuda;
};

/* Lets an ordinary test run on foreign memory. It has the foreign copies of one Op's buffers. */
class Staging
{
public:
    explicit Staging(Sides side);
    void *add(const void *buffer, size_t size, bool is_written);
    Data add(const Data &data, bool is_written);
    /* Operations take turns to give the library no hint, the memory type, or a memory handle.
     * The handle needs a context, which may be NULL. */
    void add_hint(ucp_context_h context, ucp_request_param_t &param);
    /* For when the operation has ended: gives the test what the library has written. */
    void finish(ucs_status_t status);

    std::vector<void *> list; /* the buffers of a list of puts */

private:
    const Sides side;
    std::deque<ForeignBuffer> buffers;
    std::vector<std::pair<void *, const ForeignBuffer *>> written;
    std::vector<ucp_dt_iov_t> iov;
    ucp_context_h context = nullptr;
    ucp_mem_h memh = nullptr;
};

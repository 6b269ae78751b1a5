/* The owner's side of cuda_ipc: grants, and the cache of exported allocations. See ipc.h. */
#include <uct/cuda/ipc.h>

#include <ucs/datastruct/hash.h>
#include <ucs/datastruct/idtable.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fork.h>

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* What an id stands for starts with this. */
typedef enum {
    UCT_CUDA_GRANT,
    UCT_CUDA_EXPORT
} uct_cuda_object_t;

typedef struct {
    uct_cuda_object_t kind;
    uintptr_t start;
    size_t length;
    size_t users; /* in this process */
} uct_cuda_grant_t;

typedef struct {
    uct_cuda_object_t kind;
    ucs_hash_node_t node; /* by the span's id and start */
    ucs_list_link_t link; /* among the idle ones, while it has no grant */
    uint64_t id;
    size_t grants;
    uct_cuda_context_t context;
    uct_cuda_span_t span;
    uct_cuda_ipc_handle_t handle;
    uint64_t *importers; /* the names of the processes that have asked for it */
    size_t importer_count;
} uct_cuda_export_t;

/* The lock is never held while waiting for a peer. */
static struct uct_cuda_exports {
    pthread_mutex_t lock;
    uint64_t *table; /* NULL until the first grant */
    int table_fd;
    ucs_idtable_t ids; /* of grants and exports */
    ucs_hash_t by_span;
    ucs_list_link_t idle; /* the least recently used comes first */
    size_t idle_count;
} uct_cuda_exports = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* The seal lets a peer map the table with no fear of SIGBUS. */
static bool uct_cuda_table_open(void)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < UCT_CUDA_TABLE_SIZE) {
        errno = EFBIG; /* trying would raise SIGXFSZ */
        return false;
    }
    int fd = ucs_fork_withhold(memfd_create("laneway-cuda", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    void *table = fd >= 0 && ftruncate(fd, UCT_CUDA_TABLE_SIZE) == 0 &&
                          fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0
                      ? mmap(NULL, UCT_CUDA_TABLE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                      : MAP_FAILED;
    if (table == MAP_FAILED) {
        ucs_fork_close(fd);
        return false;
    }
    uct_cuda_exports.table = table;
    uct_cuda_exports.table_fd = fd;
    ucs_hash_init(&uct_cuda_exports.by_span);
    ucs_list_head_init(&uct_cuda_exports.idle);
    return true;
}

/* Returns 0 if there is no room. */
static uint64_t uct_cuda_id_add(void *object)
{
    uint64_t id = ucs_idtable_add(&uct_cuda_exports.ids, object);

    if ((uint32_t)id >= UCT_CUDA_TABLE_SLOTS) {
        ucs_idtable_remove(&uct_cuda_exports.ids, id);
        return 0;
    }
    if (id != 0) {
        __atomic_store_n(&uct_cuda_exports.table[(uint32_t)id], id, __ATOMIC_RELAXED);
    }
    return id;
}

/* The full barrier makes the removal visible before the owner writes to the buffer again. */
static void uct_cuda_id_remove(uint64_t id)
{
    __atomic_store_n(&uct_cuda_exports.table[(uint32_t)id], 0, __ATOMIC_SEQ_CST);
    ucs_idtable_remove(&uct_cuda_exports.ids, id);
}

static void *uct_cuda_id_find(uint64_t id, uct_cuda_object_t kind)
{
    uct_cuda_object_t *object = ucs_idtable_find(&uct_cuda_exports.ids, id);
    return object != NULL && *object == kind ? object : NULL;
}

/* For an idle one. Its peers then close their mappings. */
static void uct_cuda_export_drop(uct_cuda_export_t *export)
{
    uct_cuda_id_remove(export->id);
    ucs_hash_remove(&uct_cuda_exports.by_span, &export->node);
    ucs_list_del(&export->link);
    uct_cuda_exports.idle_count--;
    free(export->importers);
    free(export);
}

/* Its context must be current. */
static bool uct_cuda_export_is_allocated(const uct_cuda_export_t *export)
{
    uct_cuda_fault_t fault;
    uct_cuda_span_t now;

    return uct_cuda_span_of(export->span.start, export->span.length, &now, &fault) &&
           now.id == export->span.id;
}

static void uct_cuda_exports_drop_freed(void)
{
    uct_cuda_export_t *export, *next;
    uct_cuda_fault_t fault;

    ucs_list_for_each_safe (export, next, &uct_cuda_exports.idle, link) {
        bool is_allocated = false;
        if (uct_cuda_enter(&export->context, &fault)) {
            is_allocated = uct_cuda_export_is_allocated(export);
            uct_cuda_leave();
        }
        if (!is_allocated) {
            uct_cuda_export_drop(export);
        }
    }
}

/* Makes an idle export. A freed one may have had this address, and a peer cannot map both. */
static uct_cuda_export_t *uct_cuda_export_new(const uct_cuda_context_t *context,
                                              const uct_cuda_span_t *span, uct_cuda_fault_t *fault)
{
    uct_cuda_exports_drop_freed();

    uct_cuda_export_t *export = calloc(1, sizeof(*export));
    if (export == NULL ||
        (span->sharing == UCT_CUDA_BY_HANDLE &&
         !UCT_CUDA_TRY(fault, cuIpcGetMemHandle, &export->handle, span->start)) ||
        (export->id = uct_cuda_id_add(export)) == 0) {
        free(export);
        return NULL;
    }
    export->kind = UCT_CUDA_EXPORT;
    export->context = *context;
    export->span = *span;
    ucs_hash_add(&uct_cuda_exports.by_span, &export->node, span->id, (uintptr_t)span->start);
    ucs_list_add_tail(&uct_cuda_exports.idle, &export->link);
    uct_cuda_exports.idle_count++;
    return export;
}

/* Returns the id of the buffer's export, which has one grant more; or 0. */
static uint64_t uct_cuda_export_get(const void *buffer, size_t length)
{
    uct_cuda_export_t *export = NULL;
    uct_cuda_fault_t fault = {0};
    uct_cuda_context_t context;
    uct_cuda_span_t span = {.sharing = UCT_CUDA_BY_HANDLE};

    if (uct_cuda_context_of(buffer, &context, &fault) && uct_cuda_enter(&context, &fault)) {
        if (uct_cuda_span_of(buffer, length, &span, &fault) && span.sharing != UCT_CUDA_PRIVATE) {
            ucs_hash_node_t *node =
                ucs_hash_find(&uct_cuda_exports.by_span, span.id, (uintptr_t)span.start);
            export = node != NULL ? ucs_container_of(node, uct_cuda_export_t, node)
                                  : uct_cuda_export_new(&context, &span, &fault);
        }
        uct_cuda_leave();
    }

    static bool has_explained;
    if (export == NULL && span.sharing != UCT_CUDA_PRIVATE) {
        uct_cuda_warn_of_staging("share a GPU buffer", &fault, ENOMEM);
    } else if (export == NULL && !has_explained) {
        has_explained = true;
        ucs_diag("the GPU buffer at %p goes through host memory: other processes cannot map "
                 "managed memory, a pool's, or VMM memory that has no file descriptor handle",
                 buffer);
    } else if (export != NULL && export->grants++ == 0) {
        ucs_list_del(&export->link);
        uct_cuda_exports.idle_count--;
    }
    return export != NULL ? export->id : 0;
}

bool uct_cuda_grant(const void *buffer, size_t length, bool is_shared, uct_accel_key_t *key)
{
    uct_cuda_grant_t *grant = malloc(sizeof(*grant));
    uint64_t process = grant != NULL ? uct_cuda_service_start() : 0;

    *key = (uct_accel_key_t){0};
    pthread_mutex_lock(&uct_cuda_exports.lock);
    if (process == 0 || (uct_cuda_exports.table == NULL && !uct_cuda_table_open())) {
        uct_cuda_warn_of_staging("share a GPU buffer", &(uct_cuda_fault_t){0}, errno);
    } else if ((key->grant = uct_cuda_id_add(grant)) != 0) {
        *grant = (uct_cuda_grant_t){UCT_CUDA_GRANT, (uintptr_t)buffer, length, 0};
        key->process = process;
        key->allocation = is_shared ? uct_cuda_export_get(buffer, length) : 0;
    }
    pthread_mutex_unlock(&uct_cuda_exports.lock);
    if (key->grant == 0) {
        free(grant);
        return false;
    }
    return true; /* NOLINT(clang-analyzer-unix.Malloc): the table of ids has the grant */
}

/* Returns 0 beyond the last. The list only grows while the export has a grant. */
static uint64_t uct_cuda_export_importer(uint64_t id, size_t index)
{
    pthread_mutex_lock(&uct_cuda_exports.lock);
    const uct_cuda_export_t *export = uct_cuda_id_find(id, UCT_CUDA_EXPORT);
    uint64_t name = export != NULL && index < export->importer_count ? export->importers[index] : 0;
    pthread_mutex_unlock(&uct_cuda_exports.lock);
    return name;
}

/*
 * A process that has gone copies no more, nor does one that has shut its socket down on the way
 * out. One that does not answer in time is given up.
 */
static void uct_cuda_export_stop_peers(uint64_t id)
{
    uint64_t name;
    char end;

    for (size_t i = 0; (name = uct_cuda_export_importer(id, i)) != 0; i++) {
        int socket = uct_cuda_ask(name, 0);
        if (socket >= 0
                ? TEMP_FAILURE_RETRY(read(socket, &end, sizeof(end))) < 0 && errno != ECONNRESET
                : errno != ECONNREFUSED && errno != EPIPE) {
            ucs_warn("cannot make sure that a peer's GPU has stopped writing to unmapped memory: "
                     "%m; flush its puts before the unmap");
        }
        ucs_fork_close(socket);
    }
}

void uct_cuda_revoke(const uct_accel_key_t *key, bool stops_peers)
{
    if (key->process != uct_cuda_service_name()) {
        return; /* it is a parent's, or the process is exiting */
    }

    pthread_mutex_lock(&uct_cuda_exports.lock);
    uct_cuda_grant_t *grant = uct_cuda_id_find(key->grant, UCT_CUDA_GRANT);
    uct_cuda_id_remove(key->grant);
    pthread_mutex_unlock(&uct_cuda_exports.lock);
    if (grant->users > 0) {
        uct_cuda_finish_mapped_copies();
    }
    free(grant);
    if (stops_peers) {
        uct_cuda_export_stop_peers(key->allocation);
    }

    pthread_mutex_lock(&uct_cuda_exports.lock);
    uct_cuda_export_t *export = uct_cuda_id_find(key->allocation, UCT_CUDA_EXPORT);
    if (export != NULL && --export->grants == 0) {
        ucs_list_add_tail(&uct_cuda_exports.idle, &export->link);
        if (++uct_cuda_exports.idle_count > UCT_CUDA_MAX_IDLE) {
            uct_cuda_export_drop(ucs_list_head(&uct_cuda_exports.idle, uct_cuda_export_t, link));
        }
    }
    pthread_mutex_unlock(&uct_cuda_exports.lock);
}

bool uct_cuda_grant_enter(uint64_t id, uint64_t address, size_t length)
{
    pthread_mutex_lock(&uct_cuda_exports.lock);
    uct_cuda_grant_t *grant = uct_cuda_id_find(id, UCT_CUDA_GRANT);
    bool is_covered = grant != NULL && length <= grant->length &&
                      address - grant->start <= grant->length - length;
    if (is_covered) {
        grant->users++;
    }
    pthread_mutex_unlock(&uct_cuda_exports.lock);
    return is_covered;
}

bool uct_cuda_grant_check(uint64_t id, bool is_leaving)
{
    pthread_mutex_lock(&uct_cuda_exports.lock);
    uct_cuda_grant_t *grant = uct_cuda_id_find(id, UCT_CUDA_GRANT);
    if (grant != NULL && is_leaving) {
        grant->users--;
    }
    pthread_mutex_unlock(&uct_cuda_exports.lock);
    return grant != NULL;
}

/* Returns false if memory has run out. */
static bool uct_cuda_export_add_importer(uct_cuda_export_t *export, uint64_t name)
{
    for (size_t i = 0; i < export->importer_count; i++) {
        if (export->importers[i] == name) {
            return true;
        }
    }
    uint64_t *names = reallocarray(export->importers, export->importer_count + 1, sizeof(*names));
    if (names != NULL) {
        export->importers = names;
        names[export->importer_count++] = name;
    }
    return names != NULL;
}

/* Sends the VMM mapping at *address_p, and advances past it. */
static bool uct_cuda_export_send_mapping(int socket, char **address_p, uct_cuda_fault_t *fault)
{
    uct_cuda_word_t handle;
    size_t length;
    int fd;

    if (!UCT_CUDA_TRY(fault, cuMemGetAddressRange, address_p, &length, *address_p) ||
        !UCT_CUDA_TRY(fault, cuMemRetainAllocationHandle, &handle, *address_p)) {
        return false;
    }
    bool is_sent = UCT_CUDA_TRY(fault, cuMemExportToShareableHandle, &fd, handle,
                                UCT_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    uct_cuda.cuMemRelease(handle);
    if (is_sent) {
        const uct_cuda_answer_t answer = {.start = (uintptr_t)*address_p, .length = length};
        is_sent = uct_cuda_send(socket, &answer, sizeof(answer), fd);
        close(fd);
    }
    *address_p += length;
    return is_sent;
}

void uct_cuda_export_serve(int socket, const uct_cuda_request_t *request)
{
    uct_cuda_fault_t fault = {0};
    uct_cuda_export_t export = {0};

    pthread_mutex_lock(&uct_cuda_exports.lock);
    uct_cuda_export_t *found = uct_cuda_id_find(request->export, UCT_CUDA_EXPORT);
    found = found != NULL && request->process != 0 &&
                    uct_cuda_export_add_importer(found, request->process)
                ? found
                : NULL;
    export = found != NULL ? *found : export;
    int table_fd = uct_cuda_exports.table != NULL ? uct_cuda_exports.table_fd : -1;
    pthread_mutex_unlock(&uct_cuda_exports.lock);

    const uct_cuda_answer_t whole = {(uintptr_t) export.span.start, export.span.length,
                                     export.handle};
    if (!uct_cuda_send(socket, &whole, sizeof(whole), table_fd) || found == NULL) {
        return;
    }
    if (export.span.sharing == UCT_CUDA_BY_HANDLE) {
        uct_cuda_send(socket, &whole, sizeof(whole), -1);
    } else if (uct_cuda_enter(&export.context, &fault)) {
        char *address = export.span.start, *end = address + export.span.length;
        bool is_well = uct_cuda_export_is_allocated(&export);
        while (is_well && address < end) {
            is_well = uct_cuda_export_send_mapping(socket, &address, &fault);
        }
        uct_cuda_leave();
    }
    if (fault.result != UCT_CUDA_SUCCESS) {
        uct_cuda_warn_of_staging("share a GPU buffer", &fault, 0);
    }
}

void uct_cuda_exports_sweep(void)
{
    pthread_mutex_lock(&uct_cuda_exports.lock);
    if (uct_cuda_exports.table != NULL) {
        uct_cuda_exports_drop_freed();
    }
    pthread_mutex_unlock(&uct_cuda_exports.lock);
}

/* Every grant has been revoked by now, and the thread has stopped. */
void uct_cuda_exports_close(void)
{
    if (uct_cuda_exports.table == NULL) {
        return;
    }
    while (!ucs_list_is_empty(&uct_cuda_exports.idle)) {
        uct_cuda_export_drop(ucs_list_head(&uct_cuda_exports.idle, uct_cuda_export_t, link));
    }
    ucs_hash_cleanup(&uct_cuda_exports.by_span);
    ucs_idtable_cleanup(&uct_cuda_exports.ids);
    munmap(uct_cuda_exports.table, UCT_CUDA_TABLE_SIZE);
    ucs_fork_close(uct_cuda_exports.table_fd);
    uct_cuda_exports_forget();
}

void uct_cuda_exports_forget(void)
{
    uct_cuda_exports = (struct uct_cuda_exports){.lock = PTHREAD_MUTEX_INITIALIZER};
}

/* The peer's side of cuda_ipc: the cache of other processes' allocations that are mapped here. */
#include <uct/cuda/ipc.h>

#include <ucs/datastruct/hash.h>
#include <ucs/sys/fork.h>
#include <ucs/time/time.h>

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* After a failure, an allocation goes through host memory for this long before we try again. */
#define UCT_CUDA_RETRY_NS (30 * UCS_NSEC_PER_SEC)

/* Another process. It lasts as long as it has mappings. */
typedef struct {
    ucs_list_link_t link;
    uint64_t name;
    const uint64_t *table; /* NULL until it has answered */
    size_t mappings;
    size_t refs; /* to those */
    bool has_gone;
} uct_cuda_owner_t;

struct uct_accel_mapping {
    ucs_hash_node_t node; /* by the owner's name mixed with the context's id, and the export */
    ucs_list_link_t link; /* among the idle ones, while it has no reference */
    size_t refs;
    bool is_opening;
    unsigned forks; /* at its making */
    uct_cuda_owner_t *owner;
    uint64_t export;
    uct_cuda_context_t context;
    ucs_time_t retry_ns; /* 0 unless this only remembers a failure */
    uint64_t remote;     /* the owner's address for `start` */
    char *start;
    size_t length;
    size_t *pieces; /* the lengths of the VMM mappings that fill it; NULL if it has a handle */
    size_t piece_count;
};

#define UCT_CUDA_IMPORTS_INITIALIZER                                                               \
    {                                                                                              \
        .lock = PTHREAD_MUTEX_INITIALIZER, .opened = PTHREAD_COND_INITIALIZER,                     \
        .closing = PTHREAD_MUTEX_INITIALIZER,                                                      \
        .posting = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP                               \
    }

/* Opening and closing a mapping may wait for a peer or for the GPU, so `lock` is not held then. */
static struct uct_cuda_imports {
    pthread_mutex_t lock;
    pthread_cond_t opened;
    pthread_mutex_t closing;  /* is taken before `lock` */
    pthread_rwlock_t posting; /* is held from the check of a key until the GPU has the copy */
    unsigned forks;           /* between the first process and this one */
    bool is_open;
    ucs_list_link_t owners;
    ucs_hash_t by_export;
    ucs_list_link_t idle; /* the least recently used comes first */
    size_t idle_count;
} uct_cuda_imports = UCT_CUDA_IMPORTS_INITIALIZER;

/* Returns NULL when memory has run out. */
static uct_cuda_owner_t *uct_cuda_owner_get(uint64_t name)
{
    uct_cuda_owner_t *owner;

    ucs_list_for_each (owner, &uct_cuda_imports.owners, link) {
        if (owner->name == name) {
            owner->mappings++;
            return owner;
        }
    }
    owner = malloc(sizeof(*owner));
    if (owner != NULL) {
        *owner = (uct_cuda_owner_t){.name = name, .mappings = 1};
        ucs_list_add_tail(&uct_cuda_imports.owners, &owner->link);
    }
    return owner;
}

static void uct_cuda_owner_put(uct_cuda_owner_t *owner)
{
    if (--owner->mappings == 0) {
        if (owner->table != NULL) {
            munmap((void *)owner->table, UCT_CUDA_TABLE_SIZE);
        }
        ucs_list_del(&owner->link);
        free(owner);
    }
}

/* Takes the descriptor. A file that could shrink would raise SIGBUS. */
static bool uct_cuda_owner_take_table(uct_cuda_owner_t *owner, int fd)
{
    struct stat info;

    int seals = fcntl(fd, F_GET_SEALS);
    pthread_mutex_lock(&uct_cuda_imports.lock);
    errno = EPROTO;
    if (owner->table == NULL && seals >= 0 && (seals & F_SEAL_SHRINK) && fstat(fd, &info) == 0 &&
        (size_t)info.st_size >= UCT_CUDA_TABLE_SIZE) {
        void *table = mmap(NULL, UCT_CUDA_TABLE_SIZE, PROT_READ, MAP_SHARED, fd, 0);
        owner->table = table != MAP_FAILED ? table : NULL;
    }
    bool has_table = owner->table != NULL;
    pthread_mutex_unlock(&uct_cuda_imports.lock);
    ucs_fork_close(fd);
    return has_table;
}

/* A lost context has closed its IPC mappings. VMM mappings belong to no context, and are left. */
static void uct_cuda_mapping_undo(uct_accel_mapping_h mapping)
{
    uct_cuda_fault_t fault;
    bool has_entered = mapping->start != NULL && uct_cuda_enter(&mapping->context, &fault);

    if (mapping->start != NULL && mapping->pieces != NULL) {
        char *piece = mapping->start;
        for (size_t i = 0; i < mapping->piece_count; piece += mapping->pieces[i++]) {
            uct_cuda.cuMemUnmap(piece, mapping->pieces[i]);
        }
        uct_cuda.cuMemAddressFree(mapping->start, mapping->length);
    } else if (has_entered) {
        uct_cuda.cuIpcCloseMemHandle(mapping->start);
    }
    if (has_entered) {
        uct_cuda_leave();
    }
    free(mapping->pieces);
    mapping->pieces = NULL;
    mapping->start = NULL;
}

static bool uct_cuda_mapping_is_stale(const struct uct_accel_mapping *mapping, ucs_time_t now_ns)
{
    const uct_cuda_owner_t *owner = mapping->owner;

    if (mapping->retry_ns != 0) {
        return now_ns >= mapping->retry_ns;
    }
    return owner->has_gone || !uct_cuda_table_has(owner->table, mapping->export);
}

static bool uct_cuda_mappings_overlap(const struct uct_accel_mapping *a,
                                      const struct uct_accel_mapping *b)
{
    return a->owner == b->owner && a->remote < b->remote + b->length &&
           b->remote < a->remote + a->length;
}

/*
 * Closes the least recently used idle mappings until no more than `keep` are left, and the stale
 * ones: all of those, or only the ones that lie where `next` does in their owner.
 */
static void uct_cuda_imports_trim(size_t keep, const struct uct_accel_mapping *next)
{
    const ucs_time_t now_ns = ucs_time_now_ns();
    uct_accel_mapping_h mapping, following;
    ucs_list_link_t dropped;

    ucs_list_head_init(&dropped);
    pthread_mutex_lock(&uct_cuda_imports.closing);
    pthread_mutex_lock(&uct_cuda_imports.lock);
    ucs_list_for_each_safe (mapping, following, &uct_cuda_imports.idle, link) {
        if (uct_cuda_imports.idle_count > keep ||
            (uct_cuda_mapping_is_stale(mapping, now_ns) &&
             (next == NULL || uct_cuda_mappings_overlap(mapping, next)))) {
            ucs_hash_remove(&uct_cuda_imports.by_export, &mapping->node);
            ucs_list_del(&mapping->link);
            ucs_list_add_tail(&dropped, &mapping->link);
            uct_cuda_imports.idle_count--;
        }
    }
    pthread_mutex_unlock(&uct_cuda_imports.lock);

    ucs_list_for_each_safe (mapping, following, &dropped, link) {
        uct_cuda_mapping_undo(mapping);
        pthread_mutex_lock(&uct_cuda_imports.lock);
        uct_cuda_owner_put(mapping->owner);
        pthread_mutex_unlock(&uct_cuda_imports.lock);
        free(mapping);
    }
    pthread_mutex_unlock(&uct_cuda_imports.closing);
}

/* If the owner has used an address again, the driver opens it only once the old mapping is closed.
 */
static bool uct_cuda_mapping_open_handle(uct_accel_mapping_h mapping, uct_cuda_ipc_handle_t handle,
                                         uct_cuda_fault_t *fault)
{
    size_t length;
    char *start;

    uct_cuda_imports_trim(UCT_CUDA_MAX_IDLE - 1, mapping);
    if (!UCT_CUDA_TRY(fault, cuIpcOpenMemHandle, &mapping->start, handle,
                      UCT_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) ||
        !UCT_CUDA_TRY(fault, cuMemGetAddressRange, &start, &length, mapping->start)) {
        return false;
    }
    errno = EPROTO;
    return (size_t)(start + length - mapping->start) >= mapping->length;
}

/* Maps VMM memory behind the pieces so far. Takes the descriptor. */
static bool uct_cuda_mapping_add_piece(uct_accel_mapping_h mapping, size_t offset, size_t length,
                                       int fd, uct_cuda_fault_t *fault)
{
    size_t *pieces = reallocarray(mapping->pieces, mapping->piece_count + 1, sizeof(*pieces));
    uct_cuda_word_t handle;
    bool is_mapped = false;

    mapping->pieces = pieces ?: mapping->pieces;
    if (pieces != NULL &&
        (offset > 0 ||
         UCT_CUDA_TRY(fault, cuMemAddressReserve, &mapping->start, mapping->length, 0, NULL, 0)) &&
        UCT_CUDA_TRY(fault, cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)fd,
                     UCT_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)) {
        is_mapped = UCT_CUDA_TRY(fault, cuMemMap, mapping->start + offset, length, 0, handle, 0);
        uct_cuda.cuMemRelease(handle);
    }
    if (is_mapped) {
        pieces[mapping->piece_count++] = length;
    }
    ucs_fork_close(fd);
    return is_mapped;
}

/* Reads the answers that follow the first. The mapping's context must be current. */
static bool uct_cuda_mapping_fill(uct_accel_mapping_h mapping, int socket, uct_cuda_fault_t *fault)
{
    const uct_cuda_access_t access = {UCT_CU_MEM_LOCATION_TYPE_DEVICE, mapping->context.device,
                                      UCT_CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    uct_cuda_answer_t answer;
    int fd;

    for (size_t offset = 0; offset < mapping->length; offset += answer.length) {
        if (!uct_cuda_receive(socket, &answer, sizeof(answer), &fd)) {
            return false;
        }
        if (answer.start != mapping->remote + offset || answer.length == 0 ||
            answer.length > mapping->length - offset ||
            (fd < 0 && answer.length != mapping->length)) {
            ucs_fork_close(fd);
            errno = EPROTO;
            return false;
        }
        if (fd < 0) {
            return uct_cuda_mapping_open_handle(mapping, answer.handle, fault);
        }
        if (!uct_cuda_mapping_add_piece(mapping, offset, answer.length, fd, fault)) {
            return false;
        }
    }
    return UCT_CUDA_TRY(fault, cuMemSetAccess, mapping->start, mapping->length, &access, 1);
}

static void uct_cuda_mapping_open(uct_accel_mapping_h mapping)
{
    uct_cuda_fault_t fault = {0};
    uct_cuda_answer_t whole = {.length = 1};
    bool is_open = false;
    int table_fd;

    int socket = uct_cuda_ask(mapping->owner->name, mapping->export);
    if (socket >= 0 && uct_cuda_receive(socket, &whole, sizeof(whole), &table_fd) &&
        uct_cuda_owner_take_table(mapping->owner, table_fd) && whole.length > 0 &&
        uct_cuda_enter(&mapping->context, &fault)) {
        mapping->remote = whole.start;
        mapping->length = whole.length;
        is_open = uct_cuda_mapping_fill(mapping, socket, &fault);
        int error = errno;
        uct_cuda_leave();
        errno = error;
    }
    ucs_fork_close(socket);
    if (is_open) {
        return;
    }

    /* An owner that no longer has the export refuses the operation too, and that is logged. */
    if (whole.length > 0) {
        uct_cuda_warn_of_staging("map a peer's GPU buffer", &fault, errno);
    }
    uct_cuda_mapping_undo(mapping);
    mapping->retry_ns = ucs_time_now_ns() + UCT_CUDA_RETRY_NS;
}

static void uct_cuda_mapping_ref(uct_accel_mapping_h mapping)
{
    mapping->owner->refs++;
    if (mapping->refs++ == 0) {
        ucs_list_del(&mapping->link);
        uct_cuda_imports.idle_count--;
    }
}

static void uct_cuda_mapping_unref(uct_accel_mapping_h mapping)
{
    mapping->owner->refs--;
    if (--mapping->refs == 0) {
        ucs_list_add_tail(&uct_cuda_imports.idle, &mapping->link);
        uct_cuda_imports.idle_count++;
    }
}

/*
 * Finds or makes the mapping, which may only remember a failure, and takes a reference. Returns
 * NULL if memory has run out. The lock is released meanwhile.
 */
static uct_accel_mapping_h uct_cuda_mapping_get(const uct_cuda_context_t *context,
                                                const uct_accel_key_t *key)
{
    ucs_hash_node_t *node =
        ucs_hash_find(&uct_cuda_imports.by_export, key->process ^ context->id, key->allocation);
    uct_accel_mapping_h mapping;

    if (node != NULL) {
        mapping = ucs_container_of(node, struct uct_accel_mapping, node);
        uct_cuda_mapping_ref(mapping);
        while (mapping->is_opening) {
            pthread_cond_wait(&uct_cuda_imports.opened, &uct_cuda_imports.lock);
        }
        return mapping;
    }

    mapping = malloc(sizeof(*mapping));
    uct_cuda_owner_t *owner = mapping != NULL ? uct_cuda_owner_get(key->process) : NULL;
    if (owner == NULL) {
        free(mapping);
        return NULL;
    }
    *mapping = (struct uct_accel_mapping){.refs = 1,
                                          .is_opening = true,
                                          .forks = uct_cuda_imports.forks,
                                          .owner = owner,
                                          .export = key->allocation,
                                          .context = *context};
    owner->refs++;
    ucs_hash_add(&uct_cuda_imports.by_export, &mapping->node, key->process ^ context->id,
                 key->allocation);
    bool is_full = uct_cuda_imports.idle_count >= UCT_CUDA_MAX_IDLE;

    pthread_mutex_unlock(&uct_cuda_imports.lock);
    if (is_full) {
        uct_cuda_imports_trim(UCT_CUDA_MAX_IDLE - 1, mapping);
    }
    uct_cuda_mapping_open(mapping);
    pthread_mutex_lock(&uct_cuda_imports.lock);
    mapping->is_opening = false;
    pthread_cond_broadcast(&uct_cuda_imports.opened);
    return mapping;
}

void *uct_cuda_map(uct_accel_queue_h queue, const uct_accel_key_t *key, uint64_t address,
                   size_t length, uct_accel_mapping_h *mapping_p)
{
    void *local = NULL;

    *mapping_p = NULL;
    if (key->process == uct_cuda_service_name()) {
        return uct_cuda_grant_enter(key->grant, address, length) ? (void *)address : NULL;
    }
    if (key->allocation == 0 || (uct_cuda_service_name() ?: uct_cuda_service_start()) == 0) {
        return NULL;
    }

    pthread_mutex_lock(&uct_cuda_imports.lock);
    if (!uct_cuda_imports.is_open) {
        uct_cuda_imports.is_open = true;
        ucs_list_head_init(&uct_cuda_imports.owners);
        ucs_list_head_init(&uct_cuda_imports.idle);
        ucs_hash_init(&uct_cuda_imports.by_export);
    }
    uct_accel_mapping_h mapping = uct_cuda_mapping_get(&queue->context, key);
    if (mapping != NULL && mapping->start != NULL && !mapping->owner->has_gone &&
        uct_cuda_table_has(mapping->owner->table, key->grant) && length <= mapping->length &&
        address - mapping->remote <= mapping->length - length) {
        local = mapping->start + (address - mapping->remote);
        *mapping_p = mapping;
    } else if (mapping != NULL) {
        uct_cuda_mapping_unref(mapping);
    }
    pthread_mutex_unlock(&uct_cuda_imports.lock);
    return local;
}

ucs_status_t uct_cuda_post_mapped_copy(uct_accel_queue_h queue, uct_accel_mapping_h mapping,
                                       const uct_accel_key_t *key, void *dest, const void *source,
                                       size_t length)
{
    pthread_rwlock_rdlock(&uct_cuda_imports.posting);
    bool is_granted = mapping != NULL ? uct_cuda_table_has(mapping->owner->table, key->grant)
                                      : uct_cuda_grant_check(key->grant, false);
    ucs_status_t status =
        is_granted ? uct_cuda_post_copy(queue, dest, source, length) : UCS_ERR_INVALID_ADDR;
    pthread_rwlock_unlock(&uct_cuda_imports.posting);
    return status;
}

void uct_cuda_finish_mapped_copies(void)
{
    pthread_rwlock_wrlock(&uct_cuda_imports.posting);
    pthread_rwlock_unlock(&uct_cuda_imports.posting);
    uct_cuda_wait_for_all();
}

void uct_cuda_finish_copies_of(uint64_t process)
{
    const uct_cuda_owner_t *owner;
    bool is_in_use = false;

    pthread_mutex_lock(&uct_cuda_imports.lock);
    if (uct_cuda_imports.is_open) {
        ucs_list_for_each (owner, &uct_cuda_imports.owners, link) {
            is_in_use |= owner->name == process && owner->refs > 0;
        }
    }
    pthread_mutex_unlock(&uct_cuda_imports.lock);
    if (is_in_use) {
        uct_cuda_finish_mapped_copies();
    }
}

bool uct_cuda_unmap(uct_accel_mapping_h mapping, const uct_accel_key_t *key)
{
    if (mapping == NULL) {
        return key->process == uct_cuda_service_name() && uct_cuda_grant_check(key->grant, true);
    }

    bool is_granted = uct_cuda_table_has(mapping->owner->table, key->grant);
    pthread_mutex_lock(&uct_cuda_imports.lock);
    if (mapping->forks == uct_cuda_imports.forks) {
        uct_cuda_mapping_unref(mapping);
    }
    pthread_mutex_unlock(&uct_cuda_imports.lock);
    return is_granted;
}

void uct_cuda_imports_sweep(void)
{
    uct_cuda_owner_t *owner;

    pthread_mutex_lock(&uct_cuda_imports.lock);
    bool is_open = uct_cuda_imports.is_open;
    if (is_open) {
        ucs_list_for_each (owner, &uct_cuda_imports.owners, link) {
            int socket = uct_cuda_socket_open(owner->name, false);
            owner->has_gone = socket < 0 && errno == ECONNREFUSED;
            ucs_fork_close(socket);
        }
    }
    pthread_mutex_unlock(&uct_cuda_imports.lock);
    if (is_open) {
        uct_cuda_imports_trim(UCT_CUDA_MAX_IDLE, NULL);
    }
}

/* No mapping has a reference by now, and the thread has stopped. */
void uct_cuda_imports_close(void)
{
    if (uct_cuda_imports.is_open) {
        uct_cuda_imports_trim(0, NULL);
        ucs_hash_cleanup(&uct_cuda_imports.by_export);
        uct_cuda_imports.is_open = false;
    }
}

void uct_cuda_imports_forget(void)
{
    const unsigned forks = uct_cuda_imports.forks + 1;

    uct_cuda_imports = (struct uct_cuda_imports)UCT_CUDA_IMPORTS_INITIALIZER;
    uct_cuda_imports.forks = forks;
}

/*
 * Events about the address space of the process.
 *
 * Nothing is hooked or patched. An event comes from a call of a wrapper below, or from a program
 * that watches memory itself and reports to ucm_vm_mmap and ucm_vm_munmap.
 */
#ifndef UCM_API_UCM_H
#define UCM_API_UCM_H

#include <ucs/config/types.h>
#include <ucs/memory/memory_type.h>
#include <ucs/sys/topo/base/topo.h>
#include <ucs/type/status.h>

#include <sys/types.h>

BEGIN_C_DECLS

typedef enum ucm_event_type {
    UCM_EVENT_NONE = 0,

    /* One for each wrapper. */
    UCM_EVENT_MMAP = UCS_BIT(0),
    UCM_EVENT_MUNMAP = UCS_BIT(1),
    UCM_EVENT_MREMAP = UCS_BIT(2),
    UCM_EVENT_SHMAT = UCS_BIT(3),
    UCM_EVENT_SHMDT = UCS_BIT(4),
    UCM_EVENT_SBRK = UCS_BIT(5),
    UCM_EVENT_MADVISE = UCS_BIT(6),
    UCM_EVENT_BRK = UCS_BIT(7),

    /* Sent by every wrapper: after pages are mapped, and before they are unmapped. */
    UCM_EVENT_VM_MAPPED = UCS_BIT(16),
    UCM_EVENT_VM_UNMAPPED = UCS_BIT(17),

    /* Device memory. These never occur. */
    UCM_EVENT_MEM_TYPE_ALLOC = UCS_BIT(20),
    UCM_EVENT_MEM_TYPE_FREE = UCS_BIT(21),

    /* The handler accepts that it sees only the events that are reported, so it needs no hooks. */
    UCM_EVENT_FLAG_NO_INSTALL = UCS_BIT(24),
    UCM_EVENT_FLAG_EXISTING_ALLOC = UCS_BIT(25)
} ucm_event_type_t;

/* The arguments and result of a call. Until the call is made, `result` holds its failure value. */
typedef union ucm_event {
    struct {
        void *result;
        void *address;
        size_t size;
        int prot;
        int flags;
        int fd;
        off_t offset;
    } mmap;
    struct {
        int result;
        void *address;
        size_t size;
    } munmap;
    struct {
        void *result;
        void *address;
        size_t old_size;
        size_t new_size;
        int flags;
        void *new_address;
    } mremap;
    struct {
        void *result;
        int shmid;
        const void *shmaddr;
        int shmflg;
    } shmat;
    struct {
        int result;
        const void *shmaddr;
    } shmdt;
    struct {
        void *result;
        intptr_t increment;
    } sbrk;
    struct {
        int result;
        void *addr;
        size_t length;
        int advice;
    } madvise;
    struct {
        int result;
        void *addr;
    } brk;
    struct {
        void *address;
        size_t size;
    } vm_mapped, vm_unmapped;
    struct {
        void *address;
        size_t size;
        ucs_memory_type_t mem_type;
        ucs_sys_device_t sys_dev;
        uint8_t mem_flags;
    } mem_type;
} ucm_event_t;

typedef enum ucm_mmap_hook_mode {
    UCM_MMAP_HOOK_NONE,
    UCM_MMAP_HOOK_RELOC,
    UCM_MMAP_HOOK_BISTRO,
    UCM_MMAP_HOOK_LAST
} ucm_mmap_hook_mode_t;

typedef enum ucm_module_unload_prevent_mode {
    UCM_UNLOAD_PREVENT_MODE_LAZY,
    UCM_UNLOAD_PREVENT_MODE_NOW,
    UCM_UNLOAD_PREVENT_MODE_NONE,
    UCM_UNLOAD_PREVENT_MODE_LAST
} ucm_module_unload_prevent_mode_t;

/* Only `enable_events` has an effect; the rest would tune hooks. */
typedef struct ucm_global_config {
    ucs_log_level_t log_level;
    int enable_events; /* if 0, new handlers are refused */
    ucm_mmap_hook_mode_t mmap_hook_mode;
    int enable_malloc_hooks;
    int enable_malloc_reloc;
    uint64_t cuda_hook_modes;
    int enable_dynamic_mmap_thresh;
    size_t alloc_alignment;
    int dlopen_process_rpath;
    int module_unload_prevent_mode;
    int bistro_force_far_jump;
    double bistro_grace_duration;
} ucm_global_config_t;

extern ucm_global_config_t ucm_global_opts;

/* Replaces ucm_global_opts with a copy of these. */
void ucm_set_global_opts(const ucm_global_config_t *ucm_opts);

/* May run on any thread, even inside free(): it must not allocate, nor set or unset a handler. */
typedef void (*ucm_event_callback_t)(ucm_event_type_t event_type, ucm_event_t *event, void *arg);

/*
 * Handlers run from the lowest priority up. One below 0 runs before the system call, and may change
 * the arguments, or replace the call by storing a result. The other handlers see the result.
 * Returns UCS_ERR_UNSUPPORTED unless all `events` are external or UCM_EVENT_FLAG_NO_INSTALL is set.
 */
ucs_status_t ucm_set_event_handler(int events, int priority, ucm_event_callback_t cb, void *arg);

/* Unsubscribes the handler from `events`. On return, it is not running for any of them. */
void ucm_unset_event_handler(int events, ucm_event_callback_t cb, void *arg);

/*
 * Marks events as external, which means that the program reports every one of them; or undoes that.
 */
void ucm_set_external_event(int events);
void ucm_unset_external_event(int events);

/* UCS_OK if none of these events would be missed, which is so only if they are external. */
ucs_status_t ucm_test_events(int events);
ucs_status_t ucm_test_external_events(int events);

/* Report an external event. They neither allocate nor change errno. */
void ucm_vm_mmap(void *addr, size_t length);
void ucm_vm_munmap(void *addr, size_t length);

/* The calls of the C library, with their events. */
void *ucm_mmap(void *addr, size_t length, int prot, int flags, int fd, off_t offset);
int ucm_munmap(void *addr, size_t length);
void *ucm_mremap(void *old_address, size_t old_size, size_t new_size, int flags, ...);
void *ucm_shmat(int shmid, const void *shmaddr, int shmflg);
int ucm_shmdt(const void *shmaddr);
void *ucm_sbrk(intptr_t increment);
int ucm_brk(void *addr);
int ucm_madvise(void *addr, size_t length, int advice);

/* The same calls, with no events. */
void *ucm_orig_mmap(void *addr, size_t length, int prot, int flags, int fd, off_t offset);
int ucm_orig_munmap(void *addr, size_t length);
void *ucm_orig_mremap(void *old_address, size_t old_size, size_t new_size, int flags,
                      void *new_address);
void *ucm_orig_shmat(int shmid, const void *shmaddr, int shmflg);
int ucm_orig_shmdt(const void *shmaddr);
void *ucm_orig_sbrk(intptr_t increment);
int ucm_orig_brk(void *addr);
int ucm_orig_madvise(void *addr, size_t length, int advice);

/* Plain dlopen, since a new library needs no patching. */
void *ucm_dlopen(const char *filename, int flag);

END_C_DECLS

#endif

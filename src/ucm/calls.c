/*
 * The calls that change the address space, with and without events. Each ucm_perform_* makes the
 * call unless a handler has replaced it, and reports the pages that are unmapped and mapped.
 */
#include <ucm/event.h>

#include <dlfcn.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

void *ucm_orig_mmap(void *addr, size_t length, int prot, int flags, int fd, off_t offset)
{
    return mmap(addr, length, prot, flags, fd, offset);
}

static void ucm_perform_mmap(ucm_event_t *event)
{
    __auto_type call = &event->mmap;

    if (call->result == MAP_FAILED) {
        if (call->flags & MAP_FIXED) {
            ucm_vm_munmap(call->address, call->size);
        }
        call->result =
            mmap(call->address, call->size, call->prot, call->flags, call->fd, call->offset);
    }
    if (call->result != MAP_FAILED) {
        ucm_vm_mmap(call->result, call->size);
    }
}

void *ucm_mmap(void *addr, size_t length, int prot, int flags, int fd, off_t offset)
{
    ucm_event_t event = {.mmap = {MAP_FAILED, addr, length, prot, flags, fd, offset}};

    ucm_event_dispatch(UCM_EVENT_MMAP, &event, ucm_perform_mmap);
    return event.mmap.result;
}

int ucm_orig_munmap(void *addr, size_t length)
{
    return munmap(addr, length);
}

static void ucm_perform_munmap(ucm_event_t *event)
{
    ucm_vm_munmap(event->munmap.address, event->munmap.size);
    if (event->munmap.result == -1) {
        event->munmap.result = munmap(event->munmap.address, event->munmap.size);
    }
}

int ucm_munmap(void *addr, size_t length)
{
    ucm_event_t event = {.munmap = {-1, addr, length}};

    ucm_event_dispatch(UCM_EVENT_MUNMAP, &event, ucm_perform_munmap);
    return event.munmap.result;
}

void *ucm_orig_mremap(void *old_address, size_t old_size, size_t new_size, int flags,
                      void *new_address)
{
    return mremap(old_address, old_size, new_size, flags, new_address);
}

static void ucm_perform_mremap(ucm_event_t *event)
{
    __auto_type call = &event->mremap;

    ucm_vm_munmap(call->address, call->old_size);
    if (call->flags & MREMAP_FIXED) {
        ucm_vm_munmap(call->new_address, call->new_size);
    }
    if (call->result == MAP_FAILED) {
        call->result =
            mremap(call->address, call->old_size, call->new_size, call->flags, call->new_address);
    }
    if (call->result != MAP_FAILED) {
        ucm_vm_mmap(call->result, call->new_size);
    }
}

void *ucm_mremap(void *old_address, size_t old_size, size_t new_size, int flags, ...)
{
    ucm_event_t event = {.mremap = {MAP_FAILED, old_address, old_size, new_size, flags, NULL}};
    va_list args;

    if (flags & MREMAP_FIXED) {
        va_start(args, flags);
        event.mremap.new_address = va_arg(args, void *);
        va_end(args);
    }
    ucm_event_dispatch(UCM_EVENT_MREMAP, &event, ucm_perform_mremap);
    return event.mremap.result;
}

void *ucm_orig_shmat(int shmid, const void *shmaddr, int shmflg)
{
    return shmat(shmid, shmaddr, shmflg);
}

static void ucm_perform_shmat(ucm_event_t *event)
{
    __auto_type call = &event->shmat;
    struct shmid_ds segment;
    size_t size = shmctl(call->shmid, IPC_STAT, &segment) == 0 ? segment.shm_segsz : 0;

    if (call->result == MAP_FAILED) {
        if (call->shmflg & SHM_REMAP) {
            ucm_vm_munmap((char *)call->shmaddr - (uintptr_t)call->shmaddr % SHMLBA, size);
        }
        call->result = shmat(call->shmid, call->shmaddr, call->shmflg);
    }
    if (call->result != MAP_FAILED) {
        ucm_vm_mmap(call->result, size);
    }
}

void *ucm_shmat(int shmid, const void *shmaddr, int shmflg)
{
    ucm_event_t event = {.shmat = {MAP_FAILED, shmid, shmaddr, shmflg}};

    ucm_event_dispatch(UCM_EVENT_SHMAT, &event, ucm_perform_shmat);
    return event.shmat.result;
}

int ucm_orig_shmdt(const void *shmaddr)
{
    return shmdt(shmaddr);
}

/* Only /proc knows the size of an attached segment. mprotect may have split it into pieces. */
static size_t ucm_segment_size(const void *address)
{
    unsigned long start, end, offset, size = 0;
    FILE *maps = fopen("/proc/self/maps", "re");

    if (maps == NULL) {
        return 0;
    }
    while (fscanf(maps, "%lx-%lx %*s %lx%*[^\n]", &start, &end, &offset) == 3) {
        if (start == (uintptr_t)address + size && offset == size) {
            size += end - start;
        }
    }
    fclose(maps);
    return size;
}

static void ucm_perform_shmdt(ucm_event_t *event)
{
    ucm_vm_munmap((void *)event->shmdt.shmaddr, ucm_segment_size(event->shmdt.shmaddr));
    if (event->shmdt.result == -1) {
        event->shmdt.result = shmdt(event->shmdt.shmaddr);
    }
}

int ucm_shmdt(const void *shmaddr)
{
    ucm_event_t event = {.shmdt = {-1, shmaddr}};

    ucm_event_dispatch(UCM_EVENT_SHMDT, &event, ucm_perform_shmdt);
    return event.shmdt.result;
}

void *ucm_orig_sbrk(intptr_t increment)
{
    return sbrk(increment);
}

static void ucm_perform_sbrk(ucm_event_t *event)
{
    __auto_type call = &event->sbrk;

    if (call->increment < 0) {
        ucm_vm_munmap((char *)sbrk(0) + call->increment, -call->increment);
    }
    if (call->result == MAP_FAILED) {
        call->result = sbrk(call->increment);
    }
    if (call->result != MAP_FAILED && call->increment > 0) {
        ucm_vm_mmap(call->result, call->increment);
    }
}

void *ucm_sbrk(intptr_t increment)
{
    ucm_event_t event = {.sbrk = {MAP_FAILED, increment}};

    ucm_event_dispatch(UCM_EVENT_SBRK, &event, ucm_perform_sbrk);
    return event.sbrk.result;
}

int ucm_orig_brk(void *addr)
{
    return brk(addr);
}

static void ucm_perform_brk(ucm_event_t *event)
{
    char *old_end = sbrk(0), *new_end = event->brk.addr;

    if (new_end != NULL && new_end < old_end) {
        ucm_vm_munmap(new_end, old_end - new_end);
    }
    if (event->brk.result == -1) {
        event->brk.result = brk(new_end);
    }
    if (event->brk.result != -1 && new_end > old_end) {
        ucm_vm_mmap(old_end, new_end - old_end);
    }
}

int ucm_brk(void *addr)
{
    ucm_event_t event = {.brk = {-1, addr}};

    ucm_event_dispatch(UCM_EVENT_BRK, &event, ucm_perform_brk);
    return event.brk.result;
}

int ucm_orig_madvise(void *addr, size_t length, int advice)
{
    return madvise(addr, length, advice);
}

static void ucm_perform_madvise(ucm_event_t *event)
{
    __auto_type call = &event->madvise;

    if (call->advice == MADV_DONTNEED || call->advice == MADV_REMOVE || call->advice == MADV_FREE) {
        ucm_vm_munmap(call->addr, call->length);
    }
    if (call->result == -1) {
        call->result = madvise(call->addr, call->length, call->advice);
    }
}

int ucm_madvise(void *addr, size_t length, int advice)
{
    ucm_event_t event = {.madvise = {-1, addr, length, advice}};

    ucm_event_dispatch(UCM_EVENT_MADVISE, &event, ucm_perform_madvise);
    return event.madvise.result;
}

void *ucm_dlopen(const char *filename, int flag)
{
    return dlopen(filename, flag);
}

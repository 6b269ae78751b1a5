/*
 * GPU memory. Each allocation is a file in CUDA_MODEL_DIR, mapped at an address that only the
 * driver knows. The file's name gives its GPU and size, so the folder says how full each GPU is.
 *
 * Every user of a file has a shared flock() on it, which lasts as long as that user's mapping or
 * descriptor, and ends with a killed process. A file that nobody has locked is free memory, and
 * whoever notices that deletes it.
 */
#include "driver.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define HEADER_BYTES 4096
#define JUNK_BYTES   65536 /* new memory need not be zero; filling all of it would be slow */

static struct block *blocks;

static const char *path_of(const char *name, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/%s", settings.folder, name);
    return path;
}

static bool delete_if_unused(const char *name)
{
    char path[PATH_MAX];
    int fd = open(path_of(name, path), O_RDONLY | O_CLOEXEC);

    if (fd < 0) {
        return true;
    }
    bool unused = flock(fd, LOCK_EX | LOCK_NB) == 0;
    if (unused) {
        unlink(path);
    }
    close(fd);
    return unused;
}

static size_t sum_files(int gpu, bool delete_unused)
{
    DIR *folder = opendir(settings.folder);
    size_t sum = 0, size;
    int its_gpu;

    if (folder == NULL) {
        return 0;
    }
    for (struct dirent *entry; (entry = readdir(folder)) != NULL;) {
        if (sscanf(entry->d_name, "gpu%d-%zu-", &its_gpu, &size) == 2 &&
            !(delete_unused && delete_if_unused(entry->d_name)) && its_gpu == gpu) {
            sum += size;
        }
    }
    closedir(folder);
    return sum;
}

size_t gpu_used_bytes(int gpu)
{
    return sum_files(gpu, true);
}

static struct block *map_file(int fd, size_t size)
{
    struct block *block = malloc(sizeof(*block));
    char *start = block ? mmap(NULL, HEADER_BYTES + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                        : MAP_FAILED;

    if (start == MAP_FAILED) {
        free(block);
        return NULL;
    }
    /* A forked child must not keep the memory alive. */
    madvise(start, HEADER_BYTES + size, MADV_DONTFORK);
    *block = (struct block){
        .header = (void *)start, .bytes = start + HEADER_BYTES, .references = 1, .next = blocks};
    return blocks = block;
}

struct block *block_create(int gpu, size_t size)
{
    static unsigned serial;
    struct block_header header = {.gpu = gpu, .size = size};
    char draft[PATH_MAX], path[PATH_MAX];
    struct block *block = NULL;

    if (size > settings.gpu_bytes) {
        return NULL;
    }
    snprintf(header.name, sizeof(header.name), "gpu%d-%zu-%lx-%x", gpu, size, process_id, serial++);

    /* The file gets its name only when it is locked, or another process might delete it. */
    snprintf(draft, sizeof(draft), "%s/new-%lx", settings.folder, process_id);
    int fd = open(draft, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0) {
        return NULL;
    }
    if (flock(fd, LOCK_SH) == 0 && ftruncate(fd, HEADER_BYTES + size) == 0 &&
        rename(draft, path_of(header.name, path)) == 0 &&
        (sum_files(gpu, false) <= settings.gpu_bytes ||
         gpu_used_bytes(gpu) <= settings.gpu_bytes)) {
        block = map_file(fd, size);
    }
    close(fd);
    if (block == NULL) {
        delete_if_unused(header.name);
        return NULL;
    }
    *block->header = header;
    memset(block->bytes, 0xa5, size < JUNK_BYTES ? size : JUNK_BYTES);
    return block;
}

/* Gives a descriptor that keeps the memory alive, or -1 if the memory has been freed. */
int block_open(const char *name)
{
    char path[PATH_MAX];
    int fd = delete_if_unused(name) ? -1 : open(path_of(name, path), O_RDWR | O_CLOEXEC);

    if (fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) != 0) {
        close(fd);
        return -1;
    }
    return fd;
}

struct block *block_import(int fd)
{
    struct stat status;
    struct block *block = fstat(fd, &status) == 0 && status.st_size > HEADER_BYTES
                              ? map_file(fd, status.st_size - HEADER_BYTES)
                              : NULL;

    if (block != NULL) {
        block->imported = true;
    }
    return block;
}

struct block *block_of_handle(CUmemGenericAllocationHandle handle)
{
    for (struct block *block = blocks; block != NULL; block = block->next) {
        if ((uintptr_t)block == handle && block->handles > 0) {
            return block;
        }
    }
    misuse(CUDA_ERROR_INVALID_VALUE, "the allocation handle has been released");
    return NULL;
}

void block_put(struct block *block)
{
    struct block_header header = *block->header;
    struct block **link = &blocks;

    if (--block->references > 0) {
        return;
    }
    while (*link != block) {
        link = &(*link)->next;
    }
    *link = block->next;
    munmap(block->header, HEADER_BYTES + header.size);
    delete_if_unused(header.name);
    free(block);
}

/* The check of cuda_ipc: a child process offers a GPU buffer, and this one copies from it. */
#include <tools/info/doctor.h>

#include <uct/cuda/driver.h>
#include <uct/ext.h>

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* Starting the driver can take many seconds on a host with several GPUs. */
#define DOCTOR_PEER_SEC 60

#define DOCTOR_PATTERN 0xa5

typedef struct {
    uct_accel_key_t key;
    void *buffer;
    char failure[DOCTOR_LINE_MAX]; /* or "" */
} doctor_offer_t;

static bool doctor_make_offer(doctor_offer_t *offer)
{
    char data[DOCTOR_GPU_BYTES];
    uint64_t types;

    if (uct_ext_accels_load(&types) != UCS_OK || !(types & UCS_BIT(UCS_MEMORY_TYPE_CUDA))) {
        return false;
    }
    const uct_accel_t *accel = uct_ext_accel(UCS_MEMORY_TYPE_CUDA);
    accel->open();
    memset(data, DOCTOR_PATTERN, sizeof(data));
    return accel->allocate(UCS_MEMORY_TYPE_CUDA, sizeof(data), &offer->buffer) == UCS_OK &&
           accel->copy_now(offer->buffer, data, sizeof(data), false) == UCS_OK &&
           accel->grant(offer->buffer, sizeof(data), true, &offer->key) &&
           offer->key.allocation != 0;
}

/* Answers one request, and lasts until its parent closes the socket. */
static __attribute__((noreturn)) void doctor_peer_run(int socket)
{
    doctor_offer_t offer = {0};
    char request;

    doctor_begin("GPU IPC", NULL);
    if (recv(socket, &request, 1, 0) == 1) {
        if (!doctor_make_offer(&offer)) {
            snprintf(offer.failure, sizeof(offer.failure), "%s", doctor_take_log());
        }
        send(socket, &offer, sizeof(offer), MSG_NOSIGNAL);
        recv(socket, &request, 1, 0);
    }
    _exit(0);
}

doctor_peer_t doctor_peer_start(void)
{
    int ends[2], count;

    if (!uct_cuda_load() || uct_cuda.cuDeviceGetCount(&count) == UCT_CUDA_SUCCESS) {
        return (doctor_peer_t){.why_absent =
                                   "another topic has started the driver; give --doctor alone"};
    }
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        return (doctor_peer_t){.why_absent = strerror(errno)};
    }
    doctor_peer_t peer = {.pid = fork(), .socket = ends[0]};
    if (peer.pid == 0) {
        close(ends[0]);
        doctor_peer_run(ends[1]);
    }
    if (peer.pid < 0) {
        peer.why_absent = strerror(errno);
        close(ends[0]);
    }
    close(ends[1]);
    return peer;
}

/* The child may be stuck in the driver. */
void doctor_peer_end(const doctor_peer_t *peer)
{
    if (peer->why_absent == NULL) {
        close(peer->socket);
        kill(peer->pid, SIGKILL);
        waitpid(peer->pid, NULL, 0);
    }
}

/* Returns why the offered data has not arrived in the buffer, or NULL. */
static const char *doctor_take_offer(const doctor_offer_t *offer, void *buffer)
{
    static char staging[DOCTOR_GPU_BYTES] __attribute__((aligned(DOCTOR_GPU_BYTES)));
    const uct_accel_t *accel = uct_ext_accel(UCS_MEMORY_TYPE_CUDA);
    char data[DOCTOR_GPU_BYTES] = {0}, expected[DOCTOR_GPU_BYTES];
    uct_accel_mapping_h mapping;
    uct_accel_queue_h queue;

    if (accel->queue_open(buffer, staging, sizeof(staging), &queue) != UCS_OK) {
        return doctor_take_log();
    }
    void *source = accel->map(queue, &offer->key, (uintptr_t)offer->buffer, sizeof(data), &mapping);
    bool is_copied = source != NULL &&
                     accel->post_mapped_copy(queue, mapping, &offer->key, buffer, source,
                                             sizeof(data)) == UCS_OK &&
                     accel->post_mark(queue) && accel->take_mark(queue, true) == UCS_OK &&
                     accel->copy_now(buffer, data, sizeof(data), true) == UCS_OK;
    if (source != NULL) {
        accel->unmap(mapping, &offer->key);
    }
    accel->queue_close(queue);

    if (!is_copied) {
        return doctor_take_log();
    }
    memset(expected, DOCTOR_PATTERN, sizeof(expected));
    return memcmp(data, expected, sizeof(data)) != 0 ? "the data arrives changed" : NULL;
}

void doctor_check_ipc(const doctor_peer_t *peer, void *buffer)
{
    const struct timeval limit = {.tv_sec = DOCTOR_PEER_SEC};
    const char *failure = "the second process does not answer";
    doctor_offer_t offer;

    if (peer->why_absent != NULL) {
        return doctor_find(DOCTOR_OK, "it is not tried: %s", peer->why_absent);
    }
    setsockopt(peer->socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit));
    if (send(peer->socket, "", 1, MSG_NOSIGNAL) == 1 &&
        recv(peer->socket, &offer, sizeof(offer), 0) == sizeof(offer)) {
        failure = offer.failure[0] != '\0' ? offer.failure : doctor_take_offer(&offer, buffer);
    }
    if (failure == NULL) {
        return doctor_find(DOCTOR_OK,
                           "one process can copy another's GPU memory, as cuda_ipc needs");
    }
    doctor_find(DOCTOR_WARNING, "it fails between two processes: %s", failure);
    doctor_cure("let processes share the GPU (nvidia-smi -c DEFAULT), or set UCX_TLS=^cuda_ipc");
}

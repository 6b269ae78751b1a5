/*
 * Frames on the side connection. The watcher thread alone reads the socket, and leaves messages in
 * a queue for the main thread. Either thread writes, under `send_lock`.
 */
#include <tools/perftest/link.h>

#include <tools/perftest/fail.h>

#include <ucs/time/time.h>

#include <endian.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define PERF_CONNECT_SEC         5
#define PERF_STALL_SEC           30
#define PERF_STALL_BYTES_PER_SEC 1e6
#define PERF_MAX_FRAME           8192

/* The sides move in step, so neither gets this many messages ahead. */
#define PERF_QUEUE_SLOTS 4

typedef enum {
    PERF_FRAME_MESSAGE,
    PERF_FRAME_ALIVE,   /* once a second */
    PERF_FRAME_FAILURE, /* the sender's last line */
    PERF_FRAME_GOODBYE
} perf_frame_type_t;

/* Little-endian, and followed by `length` bytes. */
typedef struct {
    uint32_t type;
    uint32_t length;
} perf_frame_t;

typedef struct {
    char *data; /* NULL for the peer's goodbye */
    size_t length;
} perf_message_t;

static struct {
    perf_role_t role;
    perf_server_t server;
    const char *peer;   /* for messages */
    bool has_connected; /* or has tried to */
    int fd;
    pthread_mutex_t send_lock;
    pthread_t watcher;

    perf_message_t queue[PERF_QUEUE_SLOTS];
    atomic_uint queue_posted;
    atomic_uint queue_taken;
    sem_t queue_ready;

    atomic_uint stalled_sec;
    atomic_ulong stall_limit_sec;
    const char *_Atomic stall_hint;
} perf_link = {
    .fd = -1,
    .send_lock = PTHREAD_MUTEX_INITIALIZER,
    .stall_limit_sec = PERF_STALL_SEC,
    .stall_hint = "",
};

/*
 * Never blocks: a peer that leaves a whole socket buffer unread is lost. Errors are left to the
 * reader, which may yet find the peer's explanation.
 */
static void perf_link_send_frame(perf_frame_type_t type, const void *data, size_t length)
{
    perf_frame_t frame = {.type = htole32(type), .length = htole32(length)};
    struct iovec parts[] = {{&frame, sizeof(frame)}, {(void *)data, length}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = ucs_array_size(parts)};
    ssize_t sent;

    if (perf_link.fd < 0) {
        return;
    }
    pthread_mutex_lock(&perf_link.send_lock);
    sent = sendmsg(perf_link.fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent != (ssize_t)(sizeof(frame) + length)) {
        shutdown(perf_link.fd, SHUT_WR);
    }
    pthread_mutex_unlock(&perf_link.send_lock);
}

static void perf_link_post(char *data, size_t length)
{
    if (perf_link.queue_posted - perf_link.queue_taken == PERF_QUEUE_SLOTS) {
        perf_fail("the %s is out of step", perf_link.peer);
    }
    perf_link.queue[perf_link.queue_posted % PERF_QUEUE_SLOTS] = (perf_message_t){data, length};
    perf_link.queue_posted++;
    perf_link_note_progress();
    sem_post(&perf_link.queue_ready);
}

static void perf_link_read(void *buffer, size_t length)
{
    const char *why = perf_socket_read(perf_link.fd, buffer, length, PERF_SILENCE_SEC);

    if (why != NULL) {
        perf_fail("lost the %s: %s", perf_link.peer, why);
    }
}

/* Returns false after the peer's goodbye. */
static bool perf_link_read_frame(void)
{
    perf_frame_t frame;
    size_t length;
    char *data;

    perf_link_read(&frame, sizeof(frame));
    length = le32toh(frame.length);
    if (le32toh(frame.type) > PERF_FRAME_GOODBYE || length > PERF_MAX_FRAME) {
        perf_fail("the %s sent a malformed frame", perf_link.peer);
    }
    data = perf_allocated(calloc(1, length + 1));
    perf_link_read(data, length);

    switch (le32toh(frame.type)) {
    case PERF_FRAME_MESSAGE:
        perf_link_post(data, length);
        return true;
    case PERF_FRAME_ALIVE:
        free(data);
        return true;
    case PERF_FRAME_FAILURE:
        perf_fail("the %s failed: %s", perf_link.peer, data);
    default:
        free(data);
        perf_link_post(NULL, 0);
        return false;
    }
}

/* Time-outs count ticks, not clock time, so that a job survives having both ends suspended. */
static void *perf_link_watch(void *unused)
{
    struct pollfd entry = {.fd = perf_link.fd, .events = POLLIN};
    ucs_time_t tick_ns = ucs_time_now_ns() + UCS_NSEC_PER_SEC;
    unsigned silent_sec = 0;

    for (;;) {
        ucs_time_t now_ns = ucs_time_now_ns();

        if (now_ns >= tick_ns) {
            unsigned long limit_sec = perf_link.stall_limit_sec;

            tick_ns = now_ns + UCS_NSEC_PER_SEC;
            perf_link_send_frame(PERF_FRAME_ALIVE, NULL, 0);
            if (perf_link.role != PERF_LOOPBACK && ++silent_sec > PERF_SILENCE_SEC) {
                perf_fail("lost the %s: silent for %d s", perf_link.peer, PERF_SILENCE_SEC);
            }
            /* The target of one-sided operations cannot tell whether they make progress. */
            if (perf_link.role != PERF_SERVER && ++perf_link.stalled_sec > limit_sec) {
                perf_fail("the test has stood still for %lu s%s", limit_sec, perf_link.stall_hint);
            }
        }
        if (poll(&entry, 1, (tick_ns - now_ns) / UCS_NSEC_PER_MSEC + 1) > 0) {
            silent_sec = 0;
            if (!perf_link_read_frame()) {
                return NULL;
            }
        }
    }
}

void perf_link_init(perf_role_t role, const perf_server_t *server)
{
    perf_link.role = role;
    perf_link.server = *server;
    perf_link.peer = role == PERF_SERVER ? "client" : "server";
    sem_init(&perf_link.queue_ready, 0, 0);
}

void perf_link_open(void)
{
    const perf_server_t *server = &perf_link.server;
    const char *why;
    int error;

    perf_link.has_connected = true;
    if (perf_link.role == PERF_SERVER) {
        perf_link.fd = perf_socket_accept(server);
    } else if (perf_link.role == PERF_CLIENT) {
        perf_link.fd = perf_socket_connect(server, PERF_CONNECT_SEC, &why);
        if (perf_link.fd < 0) {
            perf_fail("cannot connect to %s port %u: %s", server->host, server->port, why);
        }
    }

    error = pthread_create(&perf_link.watcher, NULL, perf_link_watch, NULL);
    if (error != 0) {
        perf_fail("cannot start a thread: %s", strerror(error));
    }
}

static perf_message_t perf_link_take(void)
{
    perf_message_t message;

    while (sem_wait(&perf_link.queue_ready) != 0) {
        /* Interrupted. */
    }
    message = perf_link.queue[perf_link.queue_taken % PERF_QUEUE_SLOTS];
    perf_link.queue_taken++;
    return message;
}

void perf_link_close(void)
{
    if (perf_link.role == PERF_LOOPBACK) {
        pthread_detach(perf_link.watcher);
        return;
    }
    perf_link_send_frame(PERF_FRAME_GOODBYE, NULL, 0);
    if (perf_link_take().data != NULL) {
        perf_fail("the %s is out of step", perf_link.peer);
    }
    pthread_join(perf_link.watcher, NULL);
}

void perf_link_send(const void *data, size_t length)
{
    if (length > PERF_MAX_FRAME) {
        perf_fail("%zu bytes of options or addresses are too many to send", length);
    }
    if (perf_link.role == PERF_LOOPBACK) {
        perf_link_post(memcpy(perf_allocated(calloc(1, length + 1)), data, length), length);
    } else {
        perf_link_send_frame(PERF_FRAME_MESSAGE, data, length);
    }
}

bool perf_link_has_message(void)
{
    return perf_link.queue_posted != perf_link.queue_taken;
}

void *perf_link_receive(size_t *length)
{
    perf_message_t message = perf_link_take();

    if (message.data == NULL) {
        perf_fail("the %s left early", perf_link.peer);
    }
    if (length != NULL) {
        *length = message.length;
    }
    return message.data;
}

void *perf_link_exchange(const void *data, size_t length)
{
    perf_link_send(data, length);
    return perf_link_receive(NULL);
}

void perf_link_swap(void *value, size_t length)
{
    size_t their_length;
    void *theirs;

    perf_link_send(value, length);
    theirs = perf_link_receive(&their_length);
    if (their_length != length) {
        perf_fail("the %s is out of step", perf_link.peer);
    }
    memcpy(value, theirs, length);
    free(theirs);
}

void perf_link_note_progress(void)
{
    /* Mostly a load, so that the threads of a test do not fight over the cache line. */
    if (atomic_load_explicit(&perf_link.stalled_sec, memory_order_relaxed) != 0) {
        atomic_store_explicit(&perf_link.stalled_sec, 0, memory_order_relaxed);
    }
}

void perf_link_allow_for(double bytes, const char *hint)
{
    perf_link.stall_hint = hint;
    perf_link.stall_limit_sec = PERF_STALL_SEC + bytes / PERF_STALL_BYTES_PER_SEC;
}

void perf_link_send_failure(const char *line)
{
    const char *why;

    /* A script that started both ends would otherwise wait for the server for ever. */
    if (perf_link.role == PERF_CLIENT && !perf_link.has_connected) {
        perf_link.fd = perf_socket_connect(&perf_link.server, 1, &why);
    }
    perf_link_send_frame(PERF_FRAME_FAILURE, line, strlen(line));
}

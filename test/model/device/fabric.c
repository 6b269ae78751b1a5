/*
 * Nodes and links. A node listens on a Unix socket in the fabric's folder. A link is a connection,
 * which carries wake-ups and tells of the peer's death, and two packet rings in shared memory.
 * Requests and answers never share a ring, so two nodes cannot block each other.
 */
#include "engine.h"

#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#define MAX_NODES  (0xc000 / MODEL_MAX_DEVICES - 1) /* to stay among the unicast LIDs */
#define MAX_LINKS  1024
#define RING_SIZE  (1u << 20)
#define MAX_PACKET (sizeof(struct model_packet) + MODEL_MAX_PAYLOAD)

/* A packet never wraps: one that starts near the end runs on into the spare bytes. */
struct ring {
    _Alignas(64) _Atomic uint32_t written;
    _Alignas(64) _Atomic uint32_t consumed;
    _Alignas(64) uint8_t bytes[RING_SIZE + MAX_PACKET];
};

struct rings {
    struct ring requests, answers;
};

struct model_link {
    int socket;
    unsigned responder;  /* the node that we called, or 0 if the peer called us */
    struct rings *rings; /* NULL until a caller's have arrived */
    struct ring *in, *out;
    bool must_wake;
};

/* The first message of a connection: one byte, with the descriptor of the rings. */
struct greeting {
    char byte;
    struct iovec vector;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message;
};

static struct {
    unsigned node;
    int listener;
    char folder[PATH_MAX];
    unsigned num_links, num_polled;
    struct model_link links[MAX_LINKS];
    struct pollfd polled[MAX_LINKS + 1]; /* the links, then the listener */
} fabric = {.listener = -1};

unsigned model_fabric_node(void)
{
    return fabric.node;
}

uint16_t model_fabric_lid(const struct model_device *device)
{
    return fabric.node * MODEL_MAX_DEVICES + device->index;
}

static int open_socket(unsigned node, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (snprintf(address->sun_path, sizeof(address->sun_path), "%s/%u", fabric.folder, node) >=
        (int)sizeof(address->sun_path)) {
        errno = ENAMETOOLONG;
        return -1;
    }
    return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* A process keeps its number for life. Each lengthens one file by a byte to draw it. */
static int draw_node_number(void)
{
    char path[PATH_MAX + 8];

    snprintf(fabric.folder, sizeof(fabric.folder), "%s", getenv("MLX5_MODEL_DIR") ?: "");
    snprintf(path, sizeof(path), "%s/nodes", fabric.folder);
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (fd < 0) {
        return errno;
    }

    off_t number = write(fd, "", 1) == 1 ? lseek(fd, 0, SEEK_CUR) : -1;
    close(fd);
    if (number < 1 || number > MAX_NODES) {
        return ENOSPC;
    }

    fabric.node = number;
    return 0;
}

int model_fabric_join(void)
{
    struct sockaddr_un address;
    int error = fabric.node == 0 ? draw_node_number() : 0;

    if (error != 0) {
        return error;
    }

    fabric.listener = open_socket(fabric.node, &address);
    if (fabric.listener < 0) {
        return errno;
    }

    unlink(address.sun_path);
    if (bind(fabric.listener, (struct sockaddr *)&address, sizeof(address)) != 0 ||
        listen(fabric.listener, MAX_LINKS) != 0) {
        error = errno;
        model_fabric_leave();
    }
    return error;
}

static void remove_link(struct model_link *link)
{
    if (link->rings != NULL) {
        model_unmap(link->rings, sizeof(*link->rings));
    }
    close(link->socket);
    *link = fabric.links[--fabric.num_links];
}

void model_fabric_leave(void)
{
    while (fabric.num_links != 0) {
        remove_link(&fabric.links[0]);
    }
    if (fabric.listener >= 0) {
        close(fabric.listener);
        fabric.listener = -1;
    }
}

/* After a fork: our copies of the sockets would hide the parent's death from its peers. */
void model_fabric_forget(void)
{
    model_fabric_leave();
    fabric.node = 0;
}

static struct model_link *add_link(int socket, unsigned responder)
{
    if (fabric.num_links == MAX_LINKS) {
        model_log("a peer is unreachable: this process has %d links already", MAX_LINKS);
        close(socket);
        return NULL;
    }

    struct model_link *link = &fabric.links[fabric.num_links++];
    *link = (struct model_link){.socket = socket, .responder = responder};
    return link;
}

static bool map_rings(struct model_link *link, int fd)
{
    link->rings = model_map(fd, sizeof(*link->rings));
    if (link->rings == NULL) {
        return false;
    }

    link->in = link->responder != 0 ? &link->rings->answers : &link->rings->requests;
    link->out = link->responder != 0 ? &link->rings->requests : &link->rings->answers;
    return true;
}

static struct cmsghdr *init_greeting(struct greeting *greeting)
{
    *greeting = (struct greeting){.vector = {&greeting->byte, 1},
                                  .message = {.msg_iov = &greeting->vector,
                                              .msg_iovlen = 1,
                                              .msg_control = greeting->control,
                                              .msg_controllen = sizeof(greeting->control)}};
    return (struct cmsghdr *)greeting->control;
}

static bool offer_rings(struct model_link *link)
{
    struct greeting greeting;
    struct cmsghdr *header = init_greeting(&greeting);
    int fd = memfd_create("mlx5-model-link", MFD_CLOEXEC);

    if (fd < 0) {
        return false;
    }

    header->cmsg_len = CMSG_LEN(sizeof(fd));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(header), &fd, sizeof(fd));
    bool sent = ftruncate(fd, sizeof(struct rings)) == 0 && map_rings(link, fd) &&
                sendmsg(link->socket, &greeting.message, MSG_NOSIGNAL) == 1;
    close(fd);
    return sent;
}

/* Returns false if the link is of no use. */
static bool accept_rings(struct model_link *link)
{
    struct greeting greeting;
    struct cmsghdr *header = init_greeting(&greeting);
    int fd;

    if (recvmsg(link->socket, &greeting.message, MSG_CMSG_CLOEXEC) != 1 ||
        header->cmsg_len != CMSG_LEN(sizeof(fd))) {
        return false;
    }

    memcpy(&fd, CMSG_DATA(header), sizeof(fd));
    bool mapped = map_rings(link, fd);
    close(fd);
    return mapped;
}

struct model_link *model_fabric_route(uint16_t lid)
{
    const unsigned node = lid / MODEL_MAX_DEVICES;
    struct sockaddr_un address;

    if (node == 0) {
        return NULL;
    }
    for (unsigned i = 0; i < fabric.num_links; i++) {
        if (fabric.links[i].responder == node) {
            return &fabric.links[i];
        }
    }

    int socket = open_socket(node, &address);
    struct model_link *link = socket < 0 ? NULL : add_link(socket, node);
    if (link != NULL && (connect(socket, (struct sockaddr *)&address, sizeof(address)) != 0 ||
                         !offer_rings(link))) {
        remove_link(link);
        return NULL;
    }
    return link;
}

static uint32_t footprint(const struct model_packet *packet)
{
    return (sizeof(*packet) + packet->size + 63) & ~63u;
}

struct model_packet *model_link_reserve(struct model_link *link)
{
    struct ring *ring = link->out;

    if (ring->written - ring->consumed > RING_SIZE - MAX_PACKET) {
        return NULL;
    }
    return (struct model_packet *)&ring->bytes[ring->written % RING_SIZE];
}

void model_link_send(struct model_link *link, const struct model_packet *packet)
{
    link->out->written += footprint(packet);
    link->must_wake = true;
}

static bool deliver(struct model_link *link, uint64_t now_ns)
{
    struct ring *ring = link->in;
    const uint32_t start = ring->consumed;
    const uint32_t end = ring->written;

    if (link->responder != 0 && model_control_holds_answers()) {
        return false;
    }
    while (ring->consumed != end) {
        struct model_packet *packet = (void *)&ring->bytes[ring->consumed % RING_SIZE];
        if (packet->due_ns > now_ns) {
            break;
        }
        if (link->responder != 0) {
            model_requester_take_answer(packet);
        } else if (!model_responder_serve(link, packet)) {
            break;
        }
        ring->consumed += footprint(packet);
    }

    /* Only a peer that had filled much of the ring can be waiting for room. */
    link->must_wake |= ring->consumed != start && ring->written - start > RING_SIZE / 2;
    return ring->consumed != start;
}

bool model_fabric_deliver(void)
{
    bool delivered = false;

    for (unsigned i = 0; i < fabric.num_links; i++) {
        delivered |= fabric.links[i].rings != NULL && deliver(&fabric.links[i], model_now_ns());
    }
    return delivered;
}

void model_fabric_wake_peers(void)
{
    for (struct model_link *link = fabric.links; link < fabric.links + fabric.num_links; link++) {
        if (link->must_wake) {
            link->must_wake = false;
            /* This fails only if the peer is dead or has wake-ups enough. */
            send(link->socket, "", 1, MSG_NOSIGNAL);
        }
    }
}

struct pollfd *model_fabric_sockets(unsigned *count)
{
    fabric.num_polled = fabric.num_links;
    for (unsigned i = 0; i < fabric.num_polled; i++) {
        fabric.polled[i] = (struct pollfd){.fd = fabric.links[i].socket, .events = POLLIN};
    }
    fabric.polled[fabric.num_polled] = (struct pollfd){.fd = fabric.listener, .events = POLLIN};
    *count = fabric.num_polled + 1;
    return fabric.polled;
}

static bool is_alive(struct model_link *link)
{
    char wakeups[256];

    if (link->rings == NULL) {
        return accept_rings(link);
    }

    ssize_t size = recv(link->socket, wakeups, sizeof(wakeups), 0);
    return size > 0 || (size < 0 && errno == EAGAIN);
}

void model_fabric_serve_sockets(void)
{
    /* Backwards, since removal moves the last link. Other threads have only added links. */
    for (unsigned i = fabric.num_polled; i-- > 0;) {
        struct model_link *link = &fabric.links[i];
        if (fabric.polled[i].revents == 0 || is_alive(link)) {
            continue;
        }

        if (link->rings != NULL) {
            /* What the peer sent before it died was already on the wire. */
            deliver(link, UINT64_MAX);
        }
        if (link->responder != 0) {
            model_requester_lose_node(link->responder);
        }
        remove_link(link);
    }

    if (fabric.polled[fabric.num_polled].revents != 0) {
        int socket = accept4(fabric.listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (socket >= 0) {
            add_link(socket, 0);
        }
    }
}

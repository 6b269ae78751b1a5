/* Junk and silence on the peer's ports. The bed is private, so nothing else can listen there. */
#include "pair.h"

#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/un.h>

enum {
    CALLS = 300,
    PEER_DESCRIPTORS = 100
};

/* One of the peer's two shm sockets. The parent has no worker yet. */
static socklen_t find_shm_socket(struct sockaddr_un *address, unsigned skipped)
{
    FILE *sockets = fopen("/proc/net/unix", "re");
    char line[256], *name = NULL;

    while (name == NULL && sockets != NULL && fgets(line, sizeof(line), sockets) != NULL) {
        name = strstr(line, "@laneway-shm-");
        name = name != NULL && skipped-- > 0 ? NULL : name;
    }
    EXPECT(name != NULL && fclose(sockets) == 0);
    size_t length = name != NULL ? strcspn(name, "\n") : 0;
    snprintf(address->sun_path + 1, sizeof(address->sun_path) - 1, "%s", name ? name + 1 : "");
    return offsetof(struct sockaddr_un, sun_path) + length;
}

/* On a "shm" socket, the "listener", or else the tcp port, which is the first of its range. */
static int call_peer(unsigned turn)
{
    struct sockaddr_in ip = {.sin_family = AF_INET,
                             .sin_port = htons(has("listener") ? LISTENER_PORT : 14000),
                             .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_un local = {.sun_family = AF_UNIX};

    int fd = has("shm") ? socket(AF_UNIX, SOCK_DGRAM, 0) : socket(AF_INET, SOCK_STREAM, 0);
    EXPECT_EQ(has("shm")
                  ? connect(fd, (struct sockaddr *)&local, find_shm_socket(&local, turn / 4 % 2))
                  : connect(fd, (struct sockaddr *)&ip, sizeof(ip)),
              0);
    return fd;
}

/* In turn: silence, a start that is cut short, an absurd length behind a good magic, and junk. */
static void misbehave(int fd, unsigned turn)
{
    char bytes[1000];
    const size_t sizes[] = {0, 2, 64, sizeof(bytes)};

    memset(bytes, 0xff, sizeof(bytes));
    if (turn % 4 < 3) {
        mempcpy(bytes, has("listener") ? "LWs1" : "LWtp", 4);
    }
    if (turn % 4 > 0) {
        send(fd, bytes, sizes[turn % 4], MSG_NOSIGNAL | MSG_DONTWAIT);
    }
}

static void strangers_call(void)
{
    int calls[CALLS] = {0};
    char byte;

    if (!is_parent) {
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){PEER_DESCRIPTORS, PEER_DESCRIPTORS});
        EXPECT_EQ(open_worker(), UCS_OK);
        start_listening();
    } else {
        await_nudge();
        for (unsigned i = 0; i < CALLS; i++) {
            misbehave(calls[i] = call_peer(i), i);
        }
        EXPECT_EQ(open_worker(), UCS_OK);
        nudge();
    }

    swap_addresses();
    dial();
    exchange();
    for (unsigned i = 0; is_parent && i < CALLS; i++) {
        EXPECT(recv(calls[i], &byte, 1, has("shm") ? MSG_DONTWAIT : 0) <= 0);
    }
    meet();
    exchange();
}

const client_case_t input_cases[] = {{"strangers", strangers_call}, {0}};

/* See support.h. Payloads and clocks serve any thread; the rest is for the main thread. */
#include "support.h"

#include <algorithm>
#include <csignal>
#include <cstring>
#include <ctime>
#include <poll.h>
#include <stdexcept>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

void give_up(const std::string &why, Where at)
{
    throw std::runtime_error(std::string(at.file) + ":" + std::to_string(at.line) + ": " + why);
}

void require(bool condition, const char *what, Where at)
{
    if (!condition) {
        give_up(std::string("not true: ") + what, at);
    }
}

Bytes pattern(size_t size, size_t seed)
{
    constexpr size_t OFFSETS = 1000003; /* a prime, so that nearby seeds never coincide */
    static const Bytes pool = [] {
        Bytes bytes(17 * MiB);
        uint64_t state = 1;
        for (uint8_t &byte : bytes) {
            state = state * 6364136223846793005U + 1;
            byte = state >> 56;
        }
        return bytes;
    }();
    return slice(pool, seed * 7919 % OFFSETS, size);
}

Bytes blank(size_t size)
{
    Bytes bytes(size, JUNK);
    return bytes;
}

Bytes slice(const Bytes &bytes, size_t offset, size_t size)
{
    require(offset <= bytes.size() && size <= bytes.size() - offset, "a slice is within bounds");
    return bytes_at(bytes.data() + offset, size);
}

Bytes bytes_at(const void *address, size_t size)
{
    const auto *first = static_cast<const uint8_t *>(address);
    return {first, first + size};
}

std::string difference(const Bytes &expected, const Bytes &actual)
{
    std::string total = std::to_string(expected.size());
    if (expected.size() != actual.size()) {
        return "got " + std::to_string(actual.size()) + " bytes instead of " + total;
    }
    if (expected == actual) {
        return "";
    }
    auto [want, got] = std::mismatch(expected.begin(), expected.end(), actual.begin());
    return "byte " + std::to_string(want - expected.begin()) + " of " + total + " is " +
           (*got == JUNK ? "untouched" : std::to_string(*got)) + " instead of " +
           (*want == JUNK ? "untouched" : std::to_string(*want));
}

static double clock_s(clockid_t clock)
{
    timespec time{};
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

double now_s()
{
    return clock_s(CLOCK_MONOTONIC);
}

double thread_cpu_s()
{
    return clock_s(CLOCK_THREAD_CPUTIME_ID);
}

double process_cpu_s()
{
    return clock_s(CLOCK_PROCESS_CPUTIME_ID);
}

double deadline_s()
{
    static const double seconds = [] {
        const char *text = getenv("TEST_DEADLINE_S");
        double value = text != nullptr ? strtod(text, nullptr) : 0;
        return value > 0 ? value : 20;
    }();
    return seconds;
}

void watchdog_restart(const std::string &activity)
{
    static char last_words[256];
    snprintf(last_words, sizeof(last_words), "watchdog: stuck in %s\n", activity.c_str());

    struct sigaction action = {};
    action.sa_handler = [](int) {
        _exit(write(STDERR_FILENO, last_words, strlen(last_words)) > 0 ? 124 : 125);
    };
    sigaction(SIGALRM, &action, nullptr);
    alarm(1 + 10 * deadline_s());
}

bool is_readable(int fd, double timeout_s)
{
    pollfd entry = {fd, POLLIN, 0};
    return TEMP_FAILURE_RETRY(poll(&entry, 1, timeout_s * 1000)) > 0;
}

Lines printed(const std::function<void(FILE *)> &action)
{
    struct File {
        FILE *stream = tmpfile();
        ~File()
        {
            if (stream != nullptr) {
                fclose(stream);
            }
        }
    } file;
    if (file.stream == nullptr) {
        give_up("cannot make a temporary file");
    }
    action(file.stream);
    rewind(file.stream);

    Lines lines;
    for (char line[4096]; fgets(line, sizeof(line), file.stream) != nullptr;) {
        lines.emplace_back(line, strcspn(line, "\n"));
    }
    return lines;
}

namespace
{
struct Redirection {
    Redirection(int fd, FILE *to) : fd(fd), saved(dup(fd))
    {
        fflush(nullptr);
        dup2(fileno(to), fd);
    }
    ~Redirection()
    {
        fflush(nullptr);
        dup2(saved, fd);
        close(saved);
    }
    int fd, saved;
};
} // namespace

Lines logged(const std::function<void()> &action)
{
    return printed([&](FILE *file) {
        Redirection out(STDOUT_FILENO, file), err(STDERR_FILENO, file);
        action();
    });
}

size_t count_containing(const Lines &lines, const std::string &text)
{
    size_t count = 0;
    for (const std::string &line : lines) {
        count += line.find(text) != std::string::npos;
    }
    return count;
}

std::string joined(const Lines &lines)
{
    std::string text;
    for (const std::string &line : lines) {
        text.append(line).append("\n");
    }
    return text;
}

ScopedEnv::ScopedEnv(const char *name, const char *value) : name(name)
{
    const char *old = getenv(name);
    was_set = old != nullptr;
    old_value = was_set ? old : "";
    setenv(name, value, 1);
}

ScopedEnv::~ScopedEnv()
{
    if (was_set) {
        setenv(name.c_str(), old_value.c_str(), 1);
    } else {
        unsetenv(name.c_str());
    }
}

void Channel::send(const Bytes &message) const
{
    require(::send(fd, message.data(), message.size(), MSG_NOSIGNAL) > 0, "the other side listens");
}

Bytes Channel::receive(Where at) const
{
    Bytes message(64 * KiB);
    require(is_readable(fd, deadline_s()), "the other process speaks in time", at);
    ssize_t size = recv(fd, message.data(), message.size(), 0);
    require(size > 0, "the other process is alive", at);
    return slice(message, 0, size);
}

Child::Child(const std::function<bool(const Channel &)> &body)
{
    int fds[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds) == 0, "a socket pair can be made");
    fflush(nullptr);
    pid = fork();
    require(pid >= 0, "the process can fork");
    close(fds[pid == 0 ? 0 : 1]);
    if (pid != 0) {
        channel.fd = fds[0];
        return;
    }

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    watchdog_restart("a child process");
    bool passed = false;
    try {
        passed = body(Channel{fds[1]});
    } catch (const std::exception &error) {
        printf("in the child: %s\n", error.what());
    }
    fflush(nullptr);
    _exit(passed ? 0 : 1);
}

Child::~Child()
{
    kill();
    close(channel.fd);
}

void Child::kill()
{
    if (pid > 0) {
        ::kill(pid, SIGKILL);
        waitpid(pid, nullptr, 0);
        pid = 0;
    }
}

bool Child::succeeded(Where at)
{
    int status = 0;
    for (double end = now_s() + deadline_s(); waitpid(pid, &status, WNOHANG) == 0; usleep(1000)) {
        require(now_s() < end, "the child ends in time", at);
    }
    pid = 0;
    return status == 0;
}

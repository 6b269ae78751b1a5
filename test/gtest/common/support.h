/* What the tests of any layer need from the process and the system: payloads, time limits, the
 * log, the environment and child processes. Nothing here knows googletest or our libraries. A
 * helper that cannot go on throws, which fails the running test at the caller's line. */
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <string>
#include <sys/types.h>
#include <vector>

using Bytes = std::vector<uint8_t>;
using Lines = std::vector<std::string>;

constexpr size_t KiB = 1024;
constexpr size_t MiB = 1024 * KiB;

/* Fills memory that must be overwritten, or must stay untouched. */
constexpr uint8_t JUNK = 0xa5;

/* As a default argument, the place of the call. */
struct Where {
    Where(const char *file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line)
    {
    }
    const char *file;
    int line;
};

[[noreturn]] void give_up(const std::string &why, Where at = {});
void require(bool condition, const char *what, Where at = {});

/* Random bytes, the same for the same seed, up to 16 MiB. */
Bytes pattern(size_t size, size_t seed);
Bytes blank(size_t size);
Bytes slice(const Bytes &bytes, size_t offset, size_t size);
Bytes bytes_at(const void *address, size_t size);
/* Empty if the two are equal; otherwise says where they part. */
std::string difference(const Bytes &expected, const Bytes &actual);

double now_s();
double thread_cpu_s();
double process_cpu_s();
/* The longest that any one wait may take: TEST_DEADLINE_S, or 20. */
double deadline_s();
/* Ends the process, naming the activity, unless called again within ten deadlines. */
void watchdog_restart(const std::string &activity);
bool is_readable(int fd, double timeout_s);

/* The lines that the action writes to the stream it is given. */
Lines printed(const std::function<void(FILE *)> &action);
/* The lines that the action writes to standard output and standard error. */
Lines logged(const std::function<void()> &action);
size_t count_containing(const Lines &lines, const std::string &text);
std::string joined(const Lines &lines);

/* Sets an environment variable until the end of the scope. */
class ScopedEnv
{
public:
    ScopedEnv(const char *name, const char *value);
    ScopedEnv(const ScopedEnv &) = delete;
    ~ScopedEnv();

private:
    std::string name, old_value;
    bool was_set;
};

/* One end of a socket pair that carries whole messages. */
struct Channel {
    void send(const Bytes &message) const;
    Bytes receive(Where at = {}) const;
    int fd;
};

/* A forked process that outlives neither this object nor its parent. */
class Child
{
public:
    explicit Child(const std::function<bool(const Channel &)> &body);
    Child(const Child &) = delete;
    ~Child();
    void kill();
    /* Waits for the end, and says whether the body returned true. */
    bool succeeded(Where at = {});

    Channel channel{-1};

private:
    pid_t pid;
};

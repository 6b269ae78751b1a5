/* What the tests of ucs share: scratch folders, waiting, and a process that starts afresh. */
#pragma once

#include "../common/support.h"

#include <filesystem>
#include <fstream>
#include <gtest/gtest.h>
#include <unistd.h>

class ScratchDir
{
public:
    ScratchDir() : path(testing::TempDir() + "ucs-XXXXXX")
    {
        require(mkdtemp(path.data()) != nullptr, "mkdtemp");
    }
    ScratchDir(const ScratchDir &) = delete;
    ~ScratchDir()
    {
        std::error_code ignored;
        std::filesystem::remove_all(path, ignored);
    }

    /* Returns the folder that holds the file. */
    std::string write(const std::string &name, const std::string &text) const
    {
        std::filesystem::path file = path + "/" + name;
        std::filesystem::create_directories(file.parent_path());
        std::ofstream(file) << text;
        return file.parent_path();
    }

    std::string path;
};

inline bool eventually(const std::function<bool()> &condition)
{
    for (double end = now_s() + deadline_s(); now_s() < end; usleep(200)) {
        if (condition()) {
            return true;
        }
    }
    return false;
}

inline size_t count_entries(const char *folder)
{
    return std::distance(std::filesystem::directory_iterator(folder), {});
}

/* Runs `body` in a new run of this program, where the libraries have just been loaded. */
inline void in_fresh_process(const std::function<void()> &body, const char *stderr_pattern = "")
{
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_EXIT((body(), _exit(testing::Test::HasFailure())), testing::ExitedWithCode(0),
                stderr_pattern);
}

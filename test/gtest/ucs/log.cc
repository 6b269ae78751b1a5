/* Log lines, where they go, and what loading libucs does. */
#include "helpers.h"

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <climits>
#include <regex.h>

static void warn()
{
    ucs_warn("a warning");
}

static void fail()
{
    errno = ENOENT;
    ucs_error("two\nlines %d: %m\n", 7);
    EXPECT_EQ(errno, ENOENT);
}

static void inform()
{
    ucs_debug("hidden");
    ucs_info("shown");
}

TEST(Log, AMessageIsOneLineInTheUsualForm)
{
    Lines log = logged(fail);
    ASSERT_EQ(log.size(), 1u);

    regex_t form;
    ASSERT_EQ(regcomp(&form,
                      R"(^\[[0-9]+\.[0-9]{6}] \[[^:]+:[0-9 ]+:[0-9]+] +log\.cc:[0-9]+ +UCX  ERROR )"
                      "two lines 7: No such file or directory$",
                      REG_EXTENDED),
              0);
    EXPECT_EQ(regexec(&form, log[0].c_str(), 0, nullptr, 0), 0) << log[0];
    regfree(&form);
}

TEST(Log, ALongMessageIsCutToWhatAPipeTakesWhole)
{
    ScratchDir dir;
    std::string path = dir.path + "/log", line;

    ASSERT_EQ(ucs_global_opts_set_value("LOG_FILE", path.c_str()), UCS_OK);
    ucs_warn("%s", std::string(10000, 'x').c_str());
    ucs_global_opts_set_value("LOG_FILE", "");
    std::getline(std::ifstream(path), line);
    EXPECT_EQ(line.size() + 1, size_t(PIPE_BUF));
    EXPECT_EQ(std::filesystem::file_size(path), size_t(PIPE_BUF));
}

TEST(Log, ALevelThatIsOffCostsNoArguments)
{
    int evaluated = 0;

    ucs_trace("%d", ++evaluated);
    EXPECT_EQ(evaluated, 0);
}

TEST(Log, AHandlerMayKeepAMessageOrPassItOn)
{
    ucs_log_push_handler([](const char *, unsigned, const char *, ucs_log_level_t level,
                            const ucs_log_component_config_t *, const char *, va_list) {
        return level == UCS_LOG_LEVEL_WARN ? UCS_LOG_FUNC_RC_STOP : UCS_LOG_FUNC_RC_CONTINUE;
    });
    EXPECT_EQ(logged(warn).size(), 0u);
    EXPECT_EQ(logged(fail).size(), 1u);
    ucs_log_pop_handler();
    EXPECT_EQ(logged(warn).size(), 1u);
}

TEST(Log, AFileIsNamedByHostAndProcess)
{
    ScratchDir dir;
    char text[256];

    ASSERT_EQ(ucs_global_opts_set_value("LOG_FILE", (dir.path + "/%h-%p.log").c_str()), UCS_OK);
    ucs_error("into the file");
    ucs_global_opts_set_value("LOG_FILE", (dir.path + "/missing/log").c_str());
    ucs_global_opts_set_value("LOG_FILE", "");

    ASSERT_GT(ucs_sys_read_file(text, sizeof(text), "%s/%s-%d.log", dir.path.c_str(),
                                ucs_sys_host_name(), getpid()),
              0);
    EXPECT_NE(strstr(text, "into the file\n"), nullptr);
    EXPECT_NE(strstr(text, "cannot open UCX_LOG_FILE"), nullptr);
}

TEST(Loading, ReadsTheLevel)
{
    ScopedEnv level("UCX_LOG_LEVEL", "Info"), file("UCX_LOG_FILE", "stderr");

    in_fresh_process(inform, "^[^\n]*INFO  shown\n$");
}

TEST(Loading, SurvivesABadLevelWithOneLine)
{
    ScopedEnv level("UCX_LOG_LEVEL", "loud"), file("UCX_LOG_FILE", "stderr");

    in_fresh_process([] { EXPECT_EQ(ucs_global_opts.log_component.log_level, UCS_LOG_LEVEL_WARN); },
                     "^[^\n]*UCX_LOG_LEVEL to 'loud': expected .FATAL[^\n]*\n$");
}

TEST(Loading, StartsNoThread)
{
    in_fresh_process([] { EXPECT_EQ(count_entries("/proc/self/task"), 1u); });
}

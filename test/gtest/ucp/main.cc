/* The entry point, which first proves which libucp is loaded. */
#include "foreign.h"

#include <climits>
#include <dlfcn.h>

static bool is_expected_library()
{
    Dl_info info;
    char path[PATH_MAX], folder[PATH_MAX];
    /* Looked up by name, since the address of a function may be a stub inside this program. */
    if (dladdr(dlsym(RTLD_NEXT, "ucp_init_version"), &info) == 0 ||
        realpath(info.dli_fname, path) == nullptr) {
        printf("cannot tell which libucp is loaded\n");
        return false;
    }
    printf("libucp: %s (%s)\n", path, is_stock() ? "stock UCX" : "Laneway");
    const char *expected = getenv("EXPECT_UCP_DIR");
    if (expected != nullptr && (realpath(expected, folder) == nullptr ||
                                std::string(path).rfind(std::string(folder) + "/", 0) != 0)) {
        printf("libucp should have come from %s\n", expected);
        return false;
    }
    return true;
}

class Watchdog : public testing::EmptyTestEventListener
{
    void OnTestStart(const testing::TestInfo &test) override
    {
        watchdog_restart(std::string(test.test_suite_name()) + "." + test.name());
    }
};

int main(int argc, char **argv)
try {
    watchdog_restart("start-up");
    setenv("UCX_NET_DEVICES", "lo", 1);
    has_foreign_memory(); /* which adds it before the first context */
    testing::InitGoogleTest(&argc, argv);
    testing::UnitTest::GetInstance()->listeners().Append(new Watchdog);
    if (!testing::GTEST_FLAG(list_tests) && !is_expected_library()) {
        return 1;
    }
    return RUN_ALL_TESTS();
} catch (const std::exception &error) {
    printf("%s\n", error.what());
    return 1;
}

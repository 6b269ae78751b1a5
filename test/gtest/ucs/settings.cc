/* Values, tables and ucx.conf. */
#include "helpers.h"

#include <ucs/config/value.h>

#include <cmath>

namespace
{
const char *const colours[] = {"red", "green", nullptr};

struct Config {
    size_t size;
    char *name;
    ucs_config_allow_list_t devices;
    double timeout;
};

const ucs_setting_t fields[] = {
    {"SIZE", "8k", "First line.\nSecond line.", UCS_SETTING_SIZE, offsetof(Config, size), nullptr},
    {"NAME", "none", "A name.", UCS_SETTING_STRING, offsetof(Config, name), nullptr},
    {"DEVICES", "all", "Devices.", UCS_SETTING_ALLOW_LIST, offsetof(Config, devices), nullptr},
    {"SIZE_WAIT", "2s", "A time.", UCS_SETTING_TIME, offsetof(Config, timeout), nullptr},
    {}};

const ucs_settings_table_t table = {"Toy", "TOY_", {"MID_", "LOW_"}, sizeof(Config), fields};

std::string read_back(const char *name, const char *env_prefix = nullptr)
{
    char text[64];
    Config config;

    require(ucs_settings_read(&table, env_prefix, &config) == UCS_OK, "read");
    require(ucs_settings_get(&table, &config, name, text, sizeof(text)) == UCS_OK, "get");
    ucs_settings_release(&table, &config);
    return text;
}

std::string canonical(ucs_setting_type_t type, const char *text)
{
    char result[256];
    ucs_value_t value;

    if (ucs_value_parse(type, colours, text, &value) != UCS_OK) {
        return "refused";
    }
    ucs_value_format(type, colours, &value, result, sizeof(result));
    ucs_value_release(type, &value);
    return result;
}

void note_unused(const ucs_settings_unused_t *unused, void *lines)
{
    std::string verdict = unused->is_known ? "known" : unused->suggestion ?: "unknown";
    static_cast<Lines *>(lines)->push_back(std::string(unused->name) + " " + verdict);
}

const ucs_settings_table_t *const tables[] = {nullptr, &table};
const ucs_settings_catalog_t catalog = {tables, 2, "UCX_TLS=all\nUCX_NET_DEVICES=all\n"};

Lines unused(const char *env_prefix = nullptr)
{
    Lines lines;
    ucs_settings_find_unused(&catalog, env_prefix, note_unused, &lines);
    return lines;
}
} // namespace

TEST(Value, TakesWhatPeopleTypeAndWhatItPrints)
{
    const struct {
        ucs_setting_type_t type;
        const char *typed, *printed;
    } cases[] = {{UCS_SETTING_BOOL, " YES ", "y"},
                 {UCS_SETTING_BOOL, "Off", "n"},
                 {UCS_SETTING_BOOL, "1", "y"},
                 {UCS_SETTING_TERNARY, "on", "yes"},
                 {UCS_SETTING_TERNARY, "TRY", "try"},
                 {UCS_SETTING_INT, "-2147483648", "-2147483648"},
                 {UCS_SETTING_UINT, "0x10", "16"},
                 {UCS_SETTING_UINT, "010", "10"},
                 {UCS_SETTING_UINT, "INF", "inf"},
                 {UCS_SETTING_UINT_AUTO, "Auto", "auto"},
                 {UCS_SETTING_SIZE, "8 KB", "8K"},
                 {UCS_SETTING_SIZE, "1.5m", "1536K"},
                 {UCS_SETTING_SIZE, "4GiB", "4G"},
                 {UCS_SETTING_SIZE, "100b", "100"},
                 {UCS_SETTING_SIZE, "0", "0"},
                 {UCS_SETTING_SIZE, "inf", "inf"},
                 {UCS_SETTING_SCOPED_SIZE, "1k", "intra:1K,inter:1K"},
                 {UCS_SETTING_SCOPED_SIZE, "inter:2k , 1k", "intra:1K,inter:2K"},
                 {UCS_SETTING_SCOPED_SIZE, "INTRA:inf", "intra:inf,inter:auto"},
                 {UCS_SETTING_TIME, "10US", "10.00us"},
                 {UCS_SETTING_TIME, "1m", "60000000.00us"},
                 {UCS_SETTING_TIME, "5ns", "0.005us"},
                 {UCS_SETTING_TIME, "0.5", "500000.00us"},
                 {UCS_SETTING_TIME, "inf", "inf"},
                 {UCS_SETTING_BANDWIDTH, "8Gbps", "1024.00MBps"},
                 {UCS_SETTING_BANDWIDTH, "2 gB/s", "2048.00MBps"},
                 {UCS_SETTING_BANDWIDTH, "auto", "auto"},
                 {UCS_SETTING_DOUBLE, "-1.5", "-1.500"},
                 {UCS_SETTING_ENUM, "GREEN", "green"},
                 {UCS_SETTING_STRING, " a b", " a b"},
                 {UCS_SETTING_NAMES, " a , B:1,", "a,B:1"},
                 {UCS_SETTING_NAMES, "", ""},
                 {UCS_SETTING_ALLOW_LIST, "ALL", "all"},
                 {UCS_SETTING_ALLOW_LIST, " ^ a, b", "^a,b"},
                 {UCS_SETTING_ALLOW_LIST, "^a,^ b", "^a,b"},
                 {UCS_SETTING_TIME, "3 usec", "3.00us"},
                 {UCS_SETTING_PORT_RANGE, "5000 - 5100", "5000-5100"},
                 {UCS_SETTING_PORT_RANGE, "0", "0"},
                 {UCS_SETTING_CURVE, "8k : 1us , 1m:0.09ms", "8K:1000ns,1M:90000ns"},
                 {UCS_SETTING_CURVE, "1:1.4ns", "1:1ns"},
                 {UCS_SETTING_CURVE, "AUTO", "auto"}};

    for (const auto &each : cases) {
        EXPECT_EQ(canonical(each.type, each.typed), each.printed) << each.typed;
        EXPECT_EQ(canonical(each.type, each.printed), each.printed);
    }
}

TEST(Value, RefusesTheRest)
{
    const std::pair<ucs_setting_type_t, const char *> cases[] = {
        {UCS_SETTING_BOOL, "2"},
        {UCS_SETTING_BOOL, ""},
        {UCS_SETTING_TERNARY, "maybe"},
        {UCS_SETTING_INT, "2147483648"},
        {UCS_SETTING_INT, "--1"},
        {UCS_SETTING_UINT, "-1"},
        {UCS_SETTING_UINT, "4294967296"},
        {UCS_SETTING_UINT, "auto"},
        {UCS_SETTING_UINT, "1x"},
        {UCS_SETTING_SIZE, "-1"},
        {UCS_SETTING_SIZE, "k"},
        {UCS_SETTING_SIZE, "8q"},
        {UCS_SETTING_SIZE, "nan"},
        {UCS_SETTING_SIZE, "99999999999T"},
        {UCS_SETTING_SIZE, ""},
        {UCS_SETTING_SCOPED_SIZE, "intra"},
        {UCS_SETTING_SCOPED_SIZE, "near:1"},
        {UCS_SETTING_TIME, "-1s"},
        {UCS_SETTING_TIME, "1 week"},
        {UCS_SETTING_BANDWIDTH, "100"},
        {UCS_SETTING_DOUBLE, "1,5"},
        {UCS_SETTING_ENUM, "gree"},
        {UCS_SETTING_ALLOW_LIST, "a,^b"},
        {UCS_SETTING_ALLOW_LIST, "a,all"},
        {UCS_SETTING_PORT_RANGE, "9-8"},
        {UCS_SETTING_PORT_RANGE, "65536"},
        {UCS_SETTING_PORT_RANGE, "1-"},
        {UCS_SETTING_CURVE, ""},
        {UCS_SETTING_CURVE, "8k"},
        {UCS_SETTING_CURVE, "8k:1us,"},
        {UCS_SETTING_CURVE, "0:1us"},
        {UCS_SETTING_CURVE, "8k:0.1ns"},
        {UCS_SETTING_CURVE, "8k:inf"},
        {UCS_SETTING_CURVE, "8k:auto"},
        {UCS_SETTING_CURVE, "inf:1s"},
        {UCS_SETTING_CURVE, "8k:1us,8k:2us"},
        {UCS_SETTING_CURVE, "8k:2us,9k:2us"}};

    for (const auto &[type, text] : cases) {
        EXPECT_EQ(canonical(type, text), "refused") << text;
    }
}

TEST(Value, CurveHasRoomForItsPointsAndNoMore)
{
    std::string text = "1:1ns";

    for (int i = 2; i <= UCS_CURVE_MAX_POINTS; i++) {
        text += "," + std::to_string(i) + ":" + std::to_string(i) + "ns";
    }
    EXPECT_EQ(canonical(UCS_SETTING_CURVE, text.c_str()), text);
    EXPECT_EQ(canonical(UCS_SETTING_CURVE, (text + ",1M:1s").c_str()), "refused");
}

TEST(Settings, TheMoreSpecificVariableWins)
{
    EXPECT_EQ(read_back("SIZE"), "8K");
    ScopedEnv low("UCX_LOW_SIZE", "1");
    EXPECT_EQ(read_back("SIZE"), "1");
    ScopedEnv mid("UCX_MID_SIZE", "2");
    EXPECT_EQ(read_back("LOW_SIZE"), "2");
    ScopedEnv own("UCX_TOY_SIZE", "3");
    EXPECT_EQ(read_back("TOY_SIZE", "MPI"), "3");
    ScopedEnv prefixed("MPI_UCX_LOW_SIZE", "4");
    EXPECT_EQ(read_back("SIZE", "MPI"), "4");
    EXPECT_EQ(read_back("SIZE"), "3");
    ScopedEnv longer_name("UCX_TOY_SIZE_WAIT", "auto");
    EXPECT_EQ(read_back("SIZE_WAIT"), "2000000.00us");
}

TEST(Settings, ABadValueGivesOneLine)
{
    ScopedEnv bad("UCX_MID_SIZE_WAIT", "soon");
    Config config;

    Lines log = logged(
        [&] { EXPECT_EQ(ucs_settings_read(&table, nullptr, &config), UCS_ERR_INVALID_PARAM); });
    ASSERT_EQ(log.size(), 1u);
    EXPECT_EQ(count_containing(log, "UCX_MID_SIZE_WAIT to 'soon': expected <number>[m|s|"), 1u)
        << log[0];
    EXPECT_EQ(config.name, nullptr);
}

TEST(Settings, AreSetClonedAndPrinted)
{
    Config original, config;
    char text[4];

    ASSERT_EQ(ucs_settings_read(&table, nullptr, &original), UCS_OK);
    EXPECT_EQ(ucs_settings_set(&table, &original, "TOY_DEVICES", "^a,b"), UCS_OK);
    EXPECT_EQ(ucs_settings_set(&table, &original, "OTHER_DEVICES", "a"), UCS_ERR_NO_ELEM);
    logged([&] {
        EXPECT_EQ(ucs_settings_set(&table, &original, "DEVICES", "a,^b"), UCS_ERR_INVALID_PARAM);
    });
    ASSERT_EQ(ucs_settings_clone(&table, &original, &config), UCS_OK);
    ucs_settings_release(&table, &original);

    EXPECT_EQ(ucs_settings_get(&table, &config, "NAME", text, sizeof(text)), UCS_OK);
    EXPECT_STREQ(text, "non");

    auto print = [&](int flags) {
        return printed([&](FILE *stream) {
            ucs_settings_print(&table, &config, stream, nullptr,
                               ucs_config_print_flags_t(flags | UCS_CONFIG_PRINT_CONFIG));
        });
    };
    EXPECT_EQ(print(UCS_CONFIG_PRINT_COMMENT_DEFAULT),
              (Lines{"# UCX_TOY_SIZE=8K", "# UCX_TOY_NAME=none", "UCX_TOY_DEVICES=^a,b",
                     "# UCX_TOY_SIZE_WAIT=2000000.00us"}));
    Lines full = print(UCS_CONFIG_PRINT_HEADER | UCS_CONFIG_PRINT_DOC);
    EXPECT_EQ(count_containing(full, "# Toy configuration"), 1u);
    EXPECT_EQ(count_containing(full, "# Second line."), 1u);
    EXPECT_EQ(count_containing(full, "# inherits:  UCX_MID_NAME, UCX_LOW_NAME"), 1u);
    ucs_settings_release(&table, &config);
}

TEST(ConfigFile, IsTakenAsPeopleSaveIt)
{
    in_fresh_process([] {
        ScratchDir dir;
        ScopedEnv place(
            "UCX_CONFIG_DIR",
            dir.write("ucx.conf",
                      "\xef\xbb\xbfUCX_TOY_SIZE = 1k # why\r\n\r\n; a comment\r\n"
                      "[Some machine]\r\nCPU model=Other\r\nUCX_TOY_SIZE=2k\r\n[All]\r\n"
                      "export UCX_TOY_NAME=\"a # b\"\r\nUCX_TOY_DEVICES='x, y'")
                .c_str());
        EXPECT_EQ(read_back("SIZE"), "1K");
        EXPECT_EQ(read_back("NAME"), "a # b");
        EXPECT_EQ(read_back("DEVICES"), "x,y");
    });
}

TEST(ConfigFile, LaterPlacesAndTheEnvironmentWin)
{
    in_fresh_process([] {
        ScratchDir dir;
        ScopedEnv home(
            "HOME",
            dir.write("home/ucx.conf", "UCX_TOY_SIZE=1\nUCX_TOY_NAME=home\nUCX_TOY_DEVICES=home\n")
                .c_str());
        ScopedEnv named(
            "UCX_CONFIG_DIR",
            dir.write("named/ucx.conf", "UCX_TOY_SIZE=2\nUCX_TOY_NAME=named\n").c_str());
        std::filesystem::current_path(dir.write("here/ucx.conf", "UCX_TOY_SIZE=3\n"));
        EXPECT_EQ(read_back("DEVICES"), "home");
        EXPECT_EQ(read_back("NAME"), "named");
        EXPECT_EQ(read_back("SIZE"), "3");
        ScopedEnv general("UCX_LOW_SIZE", "4");
        EXPECT_EQ(read_back("SIZE"), "3");
        ScopedEnv same("UCX_TOY_SIZE", "5");
        EXPECT_EQ(read_back("SIZE"), "5");
    });
}

TEST(Unused, NamesAreOursOrUcxsOrMisspelt)
{
    const std::pair<const char *, const char *> cases[] = {
        {"UCX_TOY_SIZE", nullptr},
        {"UCX_LOW_SIZE_WAIT", nullptr},
        {"UCX_TLS", nullptr},
        {"UCX_LOG_LEVEL", nullptr},
        {"UCX_HOME", nullptr},
        {"UCXX_ANYTHING", nullptr},
        {"ucx_build", nullptr},
        {"TLS", nullptr},
        {"OSHMEM_UCX_TLSS", nullptr},
        {"MPI_UCX_TOY_SIZE", nullptr},
        {"UCX_MEMTYPE_CACHE", "known"},
        {"UCX_POSIX_USE_PROC_LINK", "known"},
        {"UCX_CUDA_IPC_CACHE", "known"},
        {"UCX_RC_MLX5_BF_COPY_MODE", "known"},
        {"MPI_UCX_UNIFIED_MODE", "known"},
        {"UCX_TSL", "UCX_TLS"},
        {"UCX_NET_DEVICE", "UCX_NET_DEVICES"},
        {"UCX_TOY_SIZE_WIAT", "UCX_TOY_SIZE_WAIT"},
        {"UCX_SIZE_WAIT", "UCX_LOW_SIZE_WAIT"},
        {"UCX_LOGLEVEL", "UCX_LOG_LEVEL"},
        {"UCX_MEMTYP_CACH", "UCX_MEMTYPE_CACHE"},
        {"UCX_tls", "UCX_TLS"},
        {"ucx_tls", "UCX_TLS"},
        {"MPI_UCX_TLSS", "MPI_UCX_TLS"},
        {"UCX_PIGEON_POST", "unknown"},
        {"UCX_", "unknown"}};

    for (const auto &[name, verdict] : cases) {
        ScopedEnv variable(name, "1");
        EXPECT_EQ(unused("MPI"), verdict ? Lines{std::string(name) + " " + verdict} : Lines{});
    }
    ScopedEnv endless(("UCX_" + std::string(5000, 'X')).c_str(), "1");
    EXPECT_EQ(count_containing(unused(), "XXX unknown"), 1u);
}

TEST(Unused, AProgramMayLeaveOutThePrefixOfATable)
{
    Lines lines;
    for (const char *name : {"SIZE_WAIT", "MID_NAME", "FIFO_SIZE", "TOY_NAMES"}) {
        ucs_settings_check_name(&catalog, name, note_unused, &lines);
    }
    EXPECT_EQ(lines, (Lines{"FIFO_SIZE known", "TOY_NAMES TOY_NAME"}));
}

TEST(Unused, AFileIsSearchedTooAndEachNameComesOnce)
{
    in_fresh_process([] {
        ScratchDir dir;
        std::filesystem::current_path(
            dir.write("ucx.conf", "UCX_TLSS=a\nUCX_TLSS=b\nTOY_SIZE=1\nUCC_TLS=ucp\n"));
        ScopedEnv again("UCX_TLSS", "c");
        EXPECT_EQ(unused(), (Lines{"UCX_TLSS UCX_TLS", "TOY_SIZE UCX_TOY_SIZE"}));
    });
}

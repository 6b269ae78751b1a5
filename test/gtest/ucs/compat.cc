/* What UCC imports, used as UCC uses it. */
#include "helpers.h"

#include <ucs/config/parser.h>
#include <ucs/datastruct/mpool.h>
#include <ucs/datastruct/pgtable.h>
#include <ucs/profile/profile_defs.h>
#include <ucs/sys/string.h>
#include <ucs/type/class.h>
#include <ucs/type/spinlock.h>

#include <dlfcn.h>
#include <random>
#include <set>

namespace
{
struct Base {
    ucs_log_component_config_t log;
    ucs_config_allow_list_t tls;
};

struct Derived {
    Base super;
    unsigned long posts;
    uint64_t modes;
    ucs_config_names_array_t names;
    int topo, zcopy;
};

ucs_config_field_t base_fields[] = {
    {"LEVEL", "warn", "Level.", offsetof(Base, log), UCS_CONFIG_TYPE_LOG_COMP},
    {"TLS", "all", "Transports.", offsetof(Base, tls), UCS_CONFIG_TYPE_ALLOW_LIST},
    {}};

ucs_config_field_t derived_fields[] = {
    {"", "TLS=^a,b", nullptr, offsetof(Derived, super), UCS_CONFIG_TYPE_TABLE(base_fields)},
    {"POSTS", "auto", "", offsetof(Derived, posts), UCS_CONFIG_TYPE_ULUNITS},
    {"OLD_POSTS", nullptr, "", offsetof(Derived, posts), UCS_CONFIG_TYPE_ULUNITS},
    {"MODES", "log,accum", "", offsetof(Derived, modes),
     UCS_CONFIG_TYPE_BITMAP(ucs_profile_mode_names)},
    {"NAMES", "x, y", "", offsetof(Derived, names), UCS_CONFIG_TYPE_STRING_ARRAY},
    {"TOPO", "try", "", offsetof(Derived, topo), UCS_CONFIG_TYPE_TERNARY},
    {"ZCOPY", "y", "", offsetof(Derived, zcopy), UCS_CONFIG_TYPE_ON_OFF_AUTO},
    {}};

ucs_config_global_list_entry_t entry = {"derived", "TL_", derived_fields, sizeof(Derived), {}, 0};

Lines print_and_release(Derived &opts, int flags = 0, const char *filter = nullptr)
{
    Lines lines = printed([&](FILE *stream) {
        ucs_config_parser_print_opts(stream, "", &opts, derived_fields, "TL_", "TOY_",
                                     ucs_config_print_flags_t(flags | UCS_CONFIG_PRINT_CONFIG),
                                     filter);
    });
    ucs_config_parser_release_opts(&opts, derived_fields);
    return lines;
}
} // namespace

TEST(Parser, DefaultsSurviveACloneAndPrint)
{
    Derived opts, copy;

    ASSERT_EQ(ucs_config_parser_fill_opts(&opts, &entry, "TOY_", 0), UCS_OK);
    ASSERT_EQ(ucs_config_clone_table(&opts, &copy, derived_fields), UCS_OK);
    EXPECT_EQ(count_containing(print_and_release(opts, UCS_CONFIG_PRINT_DOC), "# inherits:  TOY_"),
              2u);
    EXPECT_EQ(print_and_release(copy),
              (Lines{"TOY_TL_LEVEL=WARN", "TOY_TL_TLS=^a,b", "TOY_TL_POSTS=auto",
                     "TOY_TL_MODES=accum,log", "TOY_TL_NAMES=x,y", "TOY_TL_TOPO=try",
                     "TOY_TL_ZCOPY=on"}));
}

TEST(Parser, OuterPrefixesWin)
{
    ScopedEnv inherited("TOY_LEVEL", "info"), weak("TOY_TLS", "weak"),
        strong("TOY_TL_TLS", "strong");
    ScopedEnv plain("TOY_TL_POSTS", "1"), prefixed("MPI_TOY_TL_OLD_POSTS", "1024");
    Derived opts;

    ASSERT_EQ(ucs_config_parser_fill_opts(&opts, &entry, "MPI_TOY_", 0), UCS_OK);
    EXPECT_EQ(opts.super.log.log_level, UCS_LOG_LEVEL_INFO);
    EXPECT_STREQ(opts.super.tls.array.names[0], "strong");
    EXPECT_EQ(print_and_release(opts, 0, "POSTS"), Lines{"TOY_TL_POSTS=1024"});
}

TEST(Parser, ABadValueChangesNothing)
{
    ScopedEnv bad("TOY_TL_MODES", "log,loud");
    Derived opts;

    Lines log = logged([&] {
        EXPECT_EQ(ucs_config_parser_fill_opts(&opts, &entry, "TOY_", 0), UCS_ERR_INVALID_PARAM);
        EXPECT_EQ(ucs_config_parser_fill_opts(&opts, &entry, "TOY_", 1), UCS_OK);
        EXPECT_EQ(ucs_config_parser_set_value(&opts, derived_fields, nullptr, "TLS", "a,^b"),
                  UCS_ERR_INVALID_PARAM);
    });
    EXPECT_EQ(count_containing(
                  log, "TOY_TL_MODES to 'log,loud': expected comma-separated list of: [accum|log]"),
              2u);
    EXPECT_EQ(opts.modes, 3u);
    EXPECT_EQ(ucs_config_parser_set_value(&opts, derived_fields, "TL_", "TOPO", "n"),
              UCS_ERR_NO_ELEM);
    EXPECT_EQ(ucs_config_parser_set_value(&opts, derived_fields, "TL_", "*TOPO", "n"), UCS_OK);
    EXPECT_EQ(opts.topo, UCS_NO);
    EXPECT_EQ(print_and_release(opts, 0, "TLS"), Lines{"TOY_TL_TLS=^a,b"});
}

TEST(MemoryPool, KeepsAlignmentAndLimitAndReportsLeaks)
{
    static int alive;
    static const ucs_mpool_ops_t ops = {ucs_mpool_hugetlb_malloc, ucs_mpool_hugetlb_free,
                                        [](ucs_mpool_t *, void *, void *) { alive++; },
                                        [](ucs_mpool_t *, void *) { alive--; }, nullptr};
    ucs_mpool_params_t params;
    ucs_mpool_t pool;
    std::set<void *> objects;

    alive = 0;
    ucs_mpool_params_reset(&params);
    logged([&] { EXPECT_EQ(ucs_mpool_init(&params, &pool), UCS_ERR_INVALID_PARAM); });
    params.elem_size = 40000;
    params.align_offset = 16;
    params.alignment = 256;
    params.elems_per_chunk = 3;
    params.grow_factor = 2;
    params.max_elems = 100;
    params.ops = &ops;
    ASSERT_EQ(ucs_mpool_init(&params, &pool), UCS_OK);

    while (void *object = ucs_mpool_get(&pool)) {
        EXPECT_EQ((uintptr_t(object) + 16) % 256, 0u);
        objects.insert(memset(object, JUNK, params.elem_size));
    }
    ASSERT_EQ(objects.size(), 100u);
    std::for_each(++objects.begin(), objects.end(), ucs_mpool_put);
    EXPECT_EQ(count_containing(logged([&] { ucs_mpool_cleanup(&pool, 1); }),
                               "1 objects were not returned"),
              1u);
    EXPECT_EQ(alive, 1);
}

TEST(PageTable, AgreesWithAPlainSearch)
{
    using Regions = std::vector<ucs_pgt_region_t *>;
    static int directories;
    auto collect = [](const ucs_pgtable_t *, ucs_pgt_region_t *region, void *found) {
        static_cast<Regions *>(found)->push_back(region);
    };
    std::vector<ucs_pgt_region_t> regions(3000);
    std::mt19937_64 random(1);
    ucs_pgtable_t table;
    Regions present, found;

    ucs_pgtable_init(
        &table, [](const ucs_pgtable_t *) { return directories++, new ucs_pgt_dir_t; },
        [](const ucs_pgtable_t *, ucs_pgt_dir_t *dir) { directories--, delete dir; });
    for (ucs_pgt_region_t &region : regions) {
        region.start = (random() % 3 << 62) + random() % 4096 * 16;
        region.end = region.start + (1 + random() % 32) * 16;

        Regions overlaps;
        std::copy_if(
            present.begin(), present.end(), std::back_inserter(overlaps),
            [&](auto *other) { return other->start < region.end && region.start < other->end; });
        std::sort(overlaps.begin(), overlaps.end(),
                  [](auto *a, auto *b) { return a->start < b->start; });
        found.clear();
        ucs_pgtable_search_range(&table, region.start, region.end - 1, collect, &found);
        ASSERT_EQ(found, overlaps);
        ASSERT_EQ(ucs_pgtable_insert(&table, &region),
                  overlaps.empty() ? UCS_OK : UCS_ERR_ALREADY_EXISTS);
        if (overlaps.empty()) {
            present.push_back(&region);
            ASSERT_EQ(ucs_pgtable_lookup(&table, region.end - 1), &region);
            ASSERT_NE(ucs_pgtable_lookup(&table, region.end), &region);
        } else {
            ASSERT_EQ(ucs_pgtable_remove(&table, &region), UCS_ERR_NO_ELEM);
            ASSERT_EQ(ucs_pgtable_remove(&table, overlaps[0]), UCS_OK);
            present.erase(std::find(present.begin(), present.end(), overlaps[0]));
        }
    }

    ucs_pgt_region_t misaligned = {8, 32};
    EXPECT_EQ(ucs_pgtable_insert(&table, &misaligned), UCS_ERR_INVALID_PARAM);
    EXPECT_EQ(ucs_pgtable_num_regions(&table), present.size());
    found.clear();
    ucs_pgtable_purge(&table, collect, &found);
    EXPECT_EQ(found.size(), present.size());
    EXPECT_EQ(directories, 0);
    ucs_pgtable_cleanup(&table);
}

TEST(Class, OnlyConstructedLevelsAreDestroyed)
{
    ucs_class_t base = {"base", 8, &void_class, nullptr,
                        [](void *order) { *static_cast<std::string *>(order) += 'b'; }};
    ucs_class_t derived = {"derived", 16, &base, nullptr,
                           [](void *order) { *static_cast<std::string *>(order) += 'd'; }};

    for (const auto &[limit, expected] : {std::pair{-1, "db"}, {2, "b"}, {1, ""}}) {
        std::string order;
        ucs_class_call_cleanup_chain(&derived, &order, limit);
        EXPECT_EQ(order, expected);
    }
}

TEST(Compat, MisuseAndRefusalsAreLogged)
{
    ucs_recursive_spinlock_t held = {{}, 1, {}};
    ucs_profile_context_t *profile;

    EXPECT_EQ(ucs_profile_init(0, "unused", 0, &profile), UCS_OK);
    ucs_profile_cleanup(profile);
    Lines log = logged([&] {
        EXPECT_EQ(ucs_profile_init(UCS_BIT(UCS_PROFILE_MODE_LOG), "file", 0, &profile),
                  UCS_ERR_UNSUPPORTED);
        ucs_recursive_spinlock_destroy(&held);
        ucs_class_check_new_func_result(UCS_OK, nullptr);
        ucs_class_check_new_func_result(UCS_ERR_NO_MEMORY, nullptr);
    });
    EXPECT_EQ(log.size(), 3u);
}

TEST(Compat, StringsAreAsUccExpects)
{
    char text[16];

    EXPECT_STREQ(ucs_memunits_range_str(1024, UCS_MEMUNITS_INF, text, sizeof(text)), "1K..inf");
    EXPECT_STREQ(ucs_memunits_range_str(5, 5, text, sizeof(text)), "5");
    EXPECT_STREQ(ucs_strncpy_safe(text, "abcdef", 4), "abc");
}

TEST(Compat, LibucsBringsInTheMathLibrary)
{
    void *libucs = dlopen("libucs.so.0", RTLD_NOW | RTLD_NOLOAD);

    ASSERT_NE(libucs, nullptr);
    EXPECT_NE(dlsym(libucs, "pow"), nullptr);
    dlclose(libucs);
}

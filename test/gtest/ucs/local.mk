if HAVE_GTEST
check_PROGRAMS += test/gtest/test_ucs

test_gtest_test_ucs_SOURCES = \
    test/gtest/common/memory.h \
    test/gtest/common/support.cc \
    test/gtest/common/support.h \
    test/gtest/ucs/async.cc \
    test/gtest/ucs/compat.cc \
    test/gtest/ucs/datastruct.cc \
    test/gtest/ucs/helpers.h \
    test/gtest/ucs/log.cc \
    test/gtest/ucs/regcache.cc \
    test/gtest/ucs/settings.cc \
    test/gtest/ucs/sys.cc \
    test/gtest/ucs/ucm.cc
test_gtest_test_ucs_LDADD   = libucs_regcache.la libucs_private.la libucs.la libucm.la \
                              -lgtest_main -lgtest
test_gtest_test_ucs_LDFLAGS = -no-install
endif

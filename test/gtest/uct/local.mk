if HAVE_GTEST
check_PROGRAMS += test/gtest/test_uct

test_gtest_test_uct_SOURCES = \
    test/gtest/common/support.cc \
    test/gtest/common/support.h \
    test/gtest/uct/connection.cc \
    test/gtest/uct/harness.cc \
    test/gtest/uct/harness.h \
    test/gtest/uct/memory.cc \
    test/gtest/uct/message.cc \
    test/gtest/uct/parts.cc \
    test/gtest/uct/ring_shim.c \
    test/gtest/uct/ring_shim.h \
    test/gtest/uct/shm.cc \
    test/gtest/uct/shm_shim.c \
    test/gtest/uct/shm_shim.h \
    test/gtest/uct/tcp.cc \
    test/gtest/uct/tcp.h \
    test/gtest/uct/tcp_calls.cc \
    test/gtest/uct/tcp_flush.cc \
    test/gtest/uct/tcp_sends.cc
if HAVE_RDMA
test_gtest_test_uct_SOURCES += \
    test/gtest/uct/mlx5.cc \
    test/gtest/uct/rc.cc \
    test/gtest/uct/rc.h \
    test/gtest/uct/rc_faults.cc \
    test/gtest/uct/rc_order.cc \
    test/gtest/uct/registration.cc \
    test/gtest/uct/sgl.cc \
    test/gtest/uct/verbs.cc
verbs_libs = -libverbs
EXTRA_test_gtest_test_uct_DEPENDENCIES = src/uct/ib/libuct_ib.la
endif
test_gtest_test_uct_LDADD   = libuct.la libucs_private.la libucs.la libucm.la -lgtest -ldl $(verbs_libs)
test_gtest_test_uct_LDFLAGS = -no-install
endif

# The software mlx5 device and its own tests. See docs/model.md.
EXTRA_DIST += test/model/with-model test/model/run docs/model.md

if HAVE_RDMA
check_LTLIBRARIES += test/model/libmlx5_model.la

test_model_libmlx5_model_la_SOURCES = \
    test/model/device/adapter.c \
    test/model/device/atomic.c \
    test/model/device/command.c \
    test/model/device/command.h \
    test/model/device/context.c \
    test/model/device/control.c \
    test/model/device/counts.c \
    test/model/device/cq.c \
    test/model/device/device.c \
    test/model/device/doorbell.c \
    test/model/device/engine.h \
    test/model/device/events.c \
    test/model/device/fabric.c \
    test/model/device/fabric.h \
    test/model/device/gpu.c \
    test/model/device/gpu.h \
    test/model/device/intercept.c \
    test/model/device/ioctl.c \
    test/model/device/landing.c \
    test/model/device/memory.c \
    test/model/device/memory.h \
    test/model/device/model.h \
    test/model/device/object.c \
    test/model/device/qp.c \
    test/model/device/qp_state.c \
    test/model/device/queues.h \
    test/model/device/receive.c \
    test/model/device/responder.c \
    test/model/device/retire.c \
    test/model/device/send.c \
    test/model/device/sysfs.c \
    test/model/device/system.c \
    test/model/device/wqe.c \
    test/model/mlx5_model.h
test_model_libmlx5_model_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
test_model_libmlx5_model_la_LIBADD = -ldl
# Libtool builds a shared object only if told where it would be installed.
test_model_libmlx5_model_la_LDFLAGS = -module -avoid-version -rpath /nowhere -Wl,--no-undefined

if HAVE_GTEST
check_PROGRAMS += test/model/test_model

test_model_test_model_SOURCES = \
    test/model/tests/datagram.cc \
    test/model/tests/events.cc \
    test/model/tests/failure.cc \
    test/model/tests/fixture.cc \
    test/model/tests/fixture.h \
    test/model/tests/ordering.cc \
    test/model/tests/strictness.cc \
    test/model/tests/transfer.cc
test_model_test_model_LDADD = -lgtest_main -lgtest -lmlx5 -libverbs -ldl
endif
endif

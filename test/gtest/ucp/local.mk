# Uses only the public API, so the same program also runs on stock UCX (see harness.h).
if HAVE_GTEST
check_PROGRAMS += test/gtest/test_ucp

test_gtest_test_ucp_SOURCES = \
    test/gtest/common/support.cc \
    test/gtest/common/support.h \
    test/gtest/ucp/atomic.cc \
    test/gtest/ucp/burst.cc \
    test/gtest/ucp/churn.cc \
    test/gtest/ucp/context.cc \
    test/gtest/ucp/datatype.cc \
    test/gtest/ucp/domain.cc \
    test/gtest/ucp/endpoint.cc \
    test/gtest/ucp/failover.cc \
    test/gtest/ucp/fence.cc \
    test/gtest/ucp/flood.cc \
    test/gtest/ucp/foreign.cc \
    test/gtest/ucp/foreign.h \
    test/gtest/ucp/gpu.cc \
    test/gtest/ucp/gpu_memory.cc \
    test/gtest/ucp/gpu_memory.h \
    test/gtest/ucp/harness.cc \
    test/gtest/ucp/harness.h \
    test/gtest/ucp/harness_op.cc \
    test/gtest/ucp/harness_protocol.cc \
    test/gtest/ucp/harness_protocol.h \
    test/gtest/ucp/harness_window.cc \
    test/gtest/ucp/lenience.cc \
    test/gtest/ucp/links.cc \
    test/gtest/ucp/links.h \
    test/gtest/ucp/listener.cc \
    test/gtest/ucp/main.cc \
    test/gtest/ucp/memory_type.cc \
    test/gtest/ucp/message.cc \
    test/gtest/ucp/mishap.cc \
    test/gtest/ucp/nic_delivery.cc \
    test/gtest/ucp/nic_order.cc \
    test/gtest/ucp/process.cc \
    test/gtest/ucp/protocols.cc \
    test/gtest/ucp/rails.cc \
    test/gtest/ucp/region.cc \
    test/gtest/ucp/registration.cc \
    test/gtest/ucp/request.cc \
    test/gtest/ucp/rma.cc \
    test/gtest/ucp/signal.cc \
    test/gtest/ucp/tag.cc \
    test/gtest/ucp/worker.cc
test_gtest_test_ucp_LDADD = test/cuda/libbuffers.la libucp.la libuct.la libucs.la -lgtest -ldl
# A real program rather than a wrapper script, with a RUNPATH, which LD_LIBRARY_PATH overrides.
test_gtest_test_ucp_LDFLAGS = -no-install -Wl,--enable-new-dtags
endif

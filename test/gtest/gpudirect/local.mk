# GPUDirect RDMA, on the mlx5 model and the software CUDA driver together.
if HAVE_GTEST
if HAVE_RDMA
check_PROGRAMS += test/gtest/test_gpudirect

test_gtest_test_gpudirect_SOURCES = test/gtest/gpudirect/gpudirect.cc
test_gtest_test_gpudirect_LDADD   = libucp.la libucs.la test/cuda/libcuda.la -lgtest_main -lgtest -ldl
test_gtest_test_gpudirect_LDFLAGS = -no-install
endif
endif

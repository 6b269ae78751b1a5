# The software CUDA driver, the libraries that stock UCX needs beside it, and its own tests.
# `make cuda-model` builds the libraries and the probe. See docs/cuda-model.md.
cuda_model_libraries = test/cuda/libcuda.la test/cuda/libcudart.la test/cuda/libnvidia-ml.la
check_LTLIBRARIES += $(cuda_model_libraries)
check_PROGRAMS    += test/cuda/probe

.PHONY: cuda-model
cuda-model: $(cuda_model_libraries) test/cuda/probe

# Libtool builds a shared object only if told where it would be installed.
cuda_model_ldflags = -shared -rpath /nowhere -Wl,--no-undefined

test_cuda_libcuda_la_SOURCES = \
    test/cuda/api.h \
    test/cuda/cuda_model.h \
    test/cuda/driver/address.c \
    test/cuda/driver/block.c \
    test/cuda/driver/call.c \
    test/cuda/driver/context.c \
    test/cuda/driver/control.c \
    test/cuda/driver/copy.c \
    test/cuda/driver/device.c \
    test/cuda/driver/driver.h \
    test/cuda/driver/ipc.c \
    test/cuda/driver/lookup.c \
    test/cuda/driver/memory.c \
    test/cuda/driver/pointer.c \
    test/cuda/driver/queue.c \
    test/cuda/driver/rdma.c \
    test/cuda/driver/region.c \
    test/cuda/driver/stream.c \
    test/cuda/driver/unsupported.c \
    test/cuda/driver/vmm.c \
    test/cuda/names.h
test_cuda_libcuda_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
# The driver's thread outlives a dlclose().
test_cuda_libcuda_la_LDFLAGS = $(cuda_model_ldflags) -version-info 1 -Wl,-z,nodelete \
                               -Wl,-Bsymbolic-functions

test_cuda_libcudart_la_SOURCES = test/cuda/runtime.c
test_cuda_libcudart_la_LIBADD  = test/cuda/libcuda.la
test_cuda_libcudart_la_LDFLAGS = $(cuda_model_ldflags) -version-info 13 -Wl,--default-symver

test_cuda_libnvidia_ml_la_SOURCES = test/cuda/nvml.c
test_cuda_libnvidia_ml_la_LDFLAGS = $(cuda_model_ldflags) -version-info 1

# GPU buffers for the library's tests.
check_LTLIBRARIES += test/cuda/libbuffers.la
test_cuda_libbuffers_la_SOURCES = test/cuda/buffers.c test/cuda/buffers.h
test_cuda_libbuffers_la_LIBADD  = -ldl

test_cuda_probe_SOURCES = test/cuda/probe.c
test_cuda_probe_LDADD   = -ldl

if HAVE_GTEST
check_PROGRAMS += test/cuda/test_cuda_model

test_cuda_test_cuda_model_SOURCES = test/cuda/tests.cc
test_cuda_test_cuda_model_LDADD   = test/cuda/libcuda.la -lgtest -ldl
test_cuda_test_cuda_model_LDFLAGS = -no-install
endif

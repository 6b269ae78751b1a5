# The tests of GPU memory between two processes. They load whichever CUDA driver they find.
check_PROGRAMS += test/gpu/test_gpu

test_gpu_test_gpu_SOURCES = \
    test/gpu/cache.c \
    test/gpu/device.c \
    test/gpu/failure.c \
    test/gpu/gpu.h \
    test/gpu/ipc.c \
    test/gpu/link.c \
    test/gpu/main.c \
    test/gpu/pair.c \
    test/gpu/process.c \
    test/gpu/progress.c
test_gpu_test_gpu_LDADD   = libucp.la libucs.la -ldl
test_gpu_test_gpu_LDFLAGS = -no-install -Wl,--enable-new-dtags

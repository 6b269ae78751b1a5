# CUDA memory, a module that libuct loads. It needs no toolkit to build. See docs/gpu.md.
EXTRA_DIST += src/uct/cuda/libuct_cuda.map

moduleexec_LTLIBRARIES += src/uct/cuda/libuct_cuda.la

src_uct_cuda_libuct_cuda_la_SOURCES = \
    src/uct/cuda/context.c \
    src/uct/cuda/cuda.h \
    src/uct/cuda/driver.c \
    src/uct/cuda/driver.h \
    src/uct/cuda/export.c \
    src/uct/cuda/import.c \
    src/uct/cuda/ipc.h \
    src/uct/cuda/memory.c \
    src/uct/cuda/module.c \
    src/uct/cuda/queue.c \
    src/uct/cuda/service.c \
    src/uct/cuda/socket.c
src_uct_cuda_libuct_cuda_la_LIBADD  = libucs_private.la libucs.la -ldl
src_uct_cuda_libuct_cuda_la_LDFLAGS = $(module_ldflags) \
    -Wl,--version-script=$(srcdir)/src/uct/cuda/libuct_cuda.map
EXTRA_src_uct_cuda_libuct_cuda_la_DEPENDENCIES = src/uct/cuda/libuct_cuda.map \
    .libs/laneway/libuct_cuda.so
CLEANFILES += .libs/laneway/libuct_cuda.so

.libs/laneway/libuct_cuda.so:
	$(AM_V_at)$(MKDIR_P) $(@D) && ln -sf ../../src/uct/cuda/.libs/libuct_cuda.so $@

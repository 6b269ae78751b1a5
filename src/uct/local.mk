include src/uct/api/local.mk

# What transports are built from. It has no state, so the RDMA module links its own copy.
noinst_LTLIBRARIES += libuct_base.la
libuct_base_la_SOURCES = \
    src/uct/base/component.h \
    src/uct/base/config.h \
    src/uct/base/costs.h \
    src/uct/base/describe.c \
    src/uct/base/ep.c \
    src/uct/base/iface.c \
    src/uct/base/iface.h

lib_LTLIBRARIES += libuct.la
libuct_la_SOURCES = \
    src/uct/accel.h \
    src/uct/api/v2/uct_v2.h \
    src/uct/base/accel.c \
    src/uct/base/allow_list.c \
    src/uct/base/api.c \
    src/uct/base/component.c \
    src/uct/base/direct.c \
    src/uct/base/direct.h \
    src/uct/base/ext.c \
    src/uct/base/guard.c \
    src/uct/base/guard.h \
    src/uct/base/loopback.c \
    src/uct/base/md.c \
    src/uct/base/module.c \
    src/uct/base/module.h \
    src/uct/base/unsupported.c \
    src/uct/cma/cma.c \
    src/uct/cma/cma.h \
    src/uct/cma/region.c \
    src/uct/cma/yama.c \
    src/uct/ring/ring.h \
    src/uct/ring/ring_am.h \
    src/uct/ring/ring_laps.h \
    src/uct/ext.h \
    src/uct/self/self.c \
    src/uct/shm/arena.c \
    src/uct/shm/arena.h \
    src/uct/shm/segment.c \
    src/uct/shm/segment.h \
    src/uct/shm/shm.h \
    src/uct/shm/shm_accept.c \
    src/uct/shm/shm_iface.c \
    src/uct/shm/shm_inbox.c \
    src/uct/shm/shm_md.c \
    src/uct/shm/shm_process.c \
    src/uct/shm/shm_process.h \
    src/uct/shm/shm_rx.c \
    src/uct/shm/shm_space.c \
    src/uct/shm/shm_sys.c \
    src/uct/shm/shm_tuning.c \
    src/uct/shm/shm_tuning.h \
    src/uct/shm/shm_tx.c \
    src/uct/shm/shm_wire.h
include src/uct/tcp/local.mk
libuct_la_LIBADD  = libuct_base.la libucs_private.la libucs.la -ldl
libuct_la_LDFLAGS = $(library_ldflags) -Wl,--version-script=$(srcdir)/src/uct/libuct.map
EXTRA_libuct_la_DEPENDENCIES = src/uct/libuct.map
EXTRA_DIST += src/uct/libuct.map

# libuct looks for modules in laneway/ beside itself. Each module has a link that gives the build
# folder the same layout as an installation, so that uninstalled programs find it.
moduleexecdir = $(libdir)/laneway
moduleexec_LTLIBRARIES =
module_ldflags = -module -avoid-version -Wl,--no-undefined -Wl,-rpath,'$$ORIGIN/..'
include src/uct/cuda/local.mk
include src/uct/ib/local.mk

# Installing links the modules again, with the installed libucs. Naming the target through a
# variable adds to automake's rule instead of replacing it.
install_modules = install-moduleexecLTLIBRARIES
$(install_modules): install-libLTLIBRARIES

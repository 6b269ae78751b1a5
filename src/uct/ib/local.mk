# The RDMA transports, a module that libuct loads if it can. See docs/rdma.md.
EXTRA_DIST += src/uct/ib/libuct_ib.map

if HAVE_RDMA
moduleexecdir = $(libdir)/laneway
moduleexec_LTLIBRARIES = src/uct/ib/libuct_ib.la

src_uct_ib_libuct_ib_la_SOURCES = \
    src/uct/ib/base/address.h \
    src/uct/ib/base/component.c \
    src/uct/ib/base/conn.c \
    src/uct/ib/base/conn.h \
    src/uct/ib/base/ep.c \
    src/uct/ib/base/handshake.c \
    src/uct/ib/base/iface.c \
    src/uct/ib/base/iface.h \
    src/uct/ib/base/mailbox.c \
    src/uct/ib/base/mailbox.h \
    src/uct/ib/base/md.c \
    src/uct/ib/base/md.h \
    src/uct/ib/base/order.c \
    src/uct/ib/base/port.c \
    src/uct/ib/base/port.h \
    src/uct/ib/base/send.h \
    src/uct/ib/base/settings.c \
    src/uct/ib/base/settings.h \
    src/uct/ib/base/spill.c \
    src/uct/ib/base/stall.c \
    src/uct/ib/base/tx.c \
    src/uct/ib/base/tx.h \
    src/uct/ib/base/wire.h \
    src/uct/ib/mlx5/cq.c \
    src/uct/ib/mlx5/cq.h \
    src/uct/ib/mlx5/doorbell.c \
    src/uct/ib/mlx5/doorbell.h \
    src/uct/ib/mlx5/iface.c \
    src/uct/ib/mlx5/library.c \
    src/uct/ib/mlx5/library.h \
    src/uct/ib/mlx5/mlx5.h \
    src/uct/ib/mlx5/progress.c \
    src/uct/ib/mlx5/send.c \
    src/uct/ib/mlx5/srq.h \
    src/uct/ib/mlx5/wqe.h \
    src/uct/ib/verbs/iface.c \
    src/uct/ib/verbs/progress.c \
    src/uct/ib/verbs/send.c \
    src/uct/ib/verbs/verbs.h
src_uct_ib_libuct_ib_la_LIBADD  = libuct_base.la libucs_regcache.la libucs_private.la libucs.la \
    libucm.la -libverbs -ldl
src_uct_ib_libuct_ib_la_LDFLAGS = -module -avoid-version -Wl,--no-undefined \
    -Wl,-rpath,'$$ORIGIN/..' -Wl,--version-script=$(srcdir)/src/uct/ib/libuct_ib.map
EXTRA_src_uct_ib_libuct_ib_la_DEPENDENCIES = src/uct/ib/libuct_ib.map $(uninstalled_ib_module)

# libuct looks for modules in laneway/ beside itself. This link gives the build folder the same
# layout as an installation, so that uninstalled programs find the module, and it finds libucm.
uninstalled_ib_module = .libs/laneway/libuct_ib.so
CLEANFILES += $(uninstalled_ib_module)
$(uninstalled_ib_module):
	$(AM_V_at)$(MKDIR_P) $(@D) && ln -sf ../../src/uct/ib/.libs/libuct_ib.so $@

# Installing links the module again, with the installed libucs. Naming the target through a
# variable adds to automake's rule instead of replacing it.
install_modules = install-moduleexecLTLIBRARIES
$(install_modules): install-libLTLIBRARIES
endif

# The RDMA transports, a module that libuct loads if it can. See docs/rdma.md.
EXTRA_DIST += src/uct/ib/libuct_ib.map

if HAVE_RDMA
moduleexec_LTLIBRARIES += src/uct/ib/libuct_ib.la

src_uct_ib_libuct_ib_la_SOURCES = \
    src/uct/ib/component.c \
    src/uct/ib/device/address.h \
    src/uct/ib/device/gpu.c \
    src/uct/ib/device/gpu.h \
    src/uct/ib/device/md.c \
    src/uct/ib/device/md.h \
    src/uct/ib/device/port.c \
    src/uct/ib/device/port.h \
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
    src/uct/ib/queue/order.c \
    src/uct/ib/queue/send.h \
    src/uct/ib/queue/tx.c \
    src/uct/ib/queue/tx.h \
    src/uct/ib/rc/close.c \
    src/uct/ib/rc/conn.c \
    src/uct/ib/rc/conn.h \
    src/uct/ib/rc/ep.c \
    src/uct/ib/rc/events.c \
    src/uct/ib/rc/handshake.c \
    src/uct/ib/rc/handshake_qp.c \
    src/uct/ib/rc/handshake_qp.h \
    src/uct/ib/rc/iface.c \
    src/uct/ib/rc/iface.h \
    src/uct/ib/rc/ops.h \
    src/uct/ib/rc/send.c \
    src/uct/ib/rc/send.h \
    src/uct/ib/rc/settings.c \
    src/uct/ib/rc/settings.h \
    src/uct/ib/rc/spill.c \
    src/uct/ib/rc/stall.c \
    src/uct/ib/rc/wire.h \
    src/uct/ib/verbs/iface.c \
    src/uct/ib/verbs/progress.c \
    src/uct/ib/verbs/send.c \
    src/uct/ib/verbs/verbs.h
src_uct_ib_libuct_ib_la_LIBADD  = libuct_base.la libucs_regcache.la libucs_private.la libucs.la \
    libucm.la -libverbs -ldl
src_uct_ib_libuct_ib_la_LDFLAGS = $(module_ldflags) \
    -Wl,--version-script=$(srcdir)/src/uct/ib/libuct_ib.map
EXTRA_src_uct_ib_libuct_ib_la_DEPENDENCIES = src/uct/ib/libuct_ib.map $(uninstalled_ib_module)

uninstalled_ib_module = .libs/laneway/libuct_ib.so
CLEANFILES += $(uninstalled_ib_module)
$(uninstalled_ib_module):
	$(AM_V_at)$(MKDIR_P) $(@D) && ln -sf ../../src/uct/ib/.libs/libuct_ib.so $@
endif

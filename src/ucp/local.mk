include src/ucp/api/local.mk

# The model is pure code, and the tests link it on its own.
noinst_LTLIBRARIES += libucp_model.la
libucp_model_la_SOURCES = \
    src/ucp/proto/adapt.c \
    src/ucp/proto/adapt.h \
    src/ucp/proto/eager_sizes.h \
    src/ucp/proto/estimate.c \
    src/ucp/proto/model.c \
    src/ucp/proto/model.h \
    src/ucp/proto/rails.c

lib_LTLIBRARIES += libucp.la
libucp_la_SOURCES = \
    src/ucp/am/am.c \
    src/ucp/am/am.h \
    src/ucp/core/bulk.c \
    src/ucp/core/bulk.h \
    src/ucp/core/compat.c \
    src/ucp/core/config.c \
    src/ucp/core/context.c \
    src/ucp/core/context.h \
    src/ucp/core/desc.h \
    src/ucp/core/describe.c \
    src/ucp/core/device.c \
    src/ucp/core/ep.c \
    src/ucp/core/ep.h \
    src/ucp/core/failover.c \
    src/ucp/core/failover.h \
    src/ucp/core/inherit.c \
    src/ucp/core/lane.c \
    src/ucp/core/lane.h \
    src/ucp/core/receive.c \
    src/ucp/core/receive.h \
    src/ucp/core/request.c \
    src/ucp/core/request.h \
    src/ucp/core/resources.c \
    src/ucp/core/send.c \
    src/ucp/core/send.h \
    src/ucp/core/wakeup.c \
    src/ucp/core/wire.c \
    src/ucp/core/wire.h \
    src/ucp/core/worker.c \
    src/ucp/core/worker.h \
    src/ucp/dt/dt.c \
    src/ucp/dt/dt.h \
    src/ucp/flow/budget.c \
    src/ucp/flow/credit.c \
    src/ucp/flow/flow.h \
    src/ucp/proto/explain.c \
    src/ucp/proto/message.c \
    src/ucp/proto/message.h \
    src/ucp/proto/tables.c \
    src/ucp/proto/tables.h \
    src/ucp/rma/atomic.c \
    src/ucp/rma/domain.c \
    src/ucp/rma/fence.c \
    src/ucp/rma/flush.c \
    src/ucp/rma/kernel.c \
    src/ucp/rma/kernel.h \
    src/ucp/rma/list.c \
    src/ucp/rma/loopback.c \
    src/ucp/rma/mem.c \
    src/ucp/rma/mem.h \
    src/ucp/rma/move.c \
    src/ucp/rma/put_get.c \
    src/ucp/rma/rkey.c \
    src/ucp/rma/rma.c \
    src/ucp/rma/rma.h \
    src/ucp/rma/signal.c \
    src/ucp/rma/target.c \
    src/ucp/rndv/rndv.c \
    src/ucp/rndv/rndv.h \
    src/ucp/rndv/share.c \
    src/ucp/rndv/share.h \
    src/ucp/stream/stream.c \
    src/ucp/stream/stream.h \
    src/ucp/tag/match.c \
    src/ucp/tag/match.h \
    src/ucp/tag/tag.c \
    src/ucp/tag/tag.h \
    src/ucp/tag/unexpected.c \
    src/ucp/tag/unexpected.h \
    src/ucp/wireup/address.c \
    src/ucp/wireup/address.h \
    src/ucp/wireup/fallback.c \
    src/ucp/wireup/fallback.h \
    src/ucp/wireup/listener.c \
    src/ucp/wireup/route.c \
    src/ucp/wireup/route.h \
    src/ucp/wireup/sockaddr.c \
    src/ucp/wireup/sockaddr.h \
    src/ucp/wireup/socket.h \
    src/ucp/wireup/wireup.c \
    src/ucp/wireup/wireup.h
libucp_la_LIBADD  = libucp_model.la libucs_private.la libuct.la libucs.la
libucp_la_LDFLAGS = $(library_ldflags) -Wl,--version-script=$(srcdir)/src/ucp/libucp.map
EXTRA_libucp_la_DEPENDENCIES = src/ucp/libucp.map
EXTRA_DIST += src/ucp/libucp.map

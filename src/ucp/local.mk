include src/ucp/api/local.mk

# The model is pure code, and the tests link it on its own.
noinst_LTLIBRARIES += libucp_model.la
libucp_model_la_SOURCES = \
    src/ucp/model/adapt.c src/ucp/model/adapt.h \
    src/ucp/model/eager_sizes.h \
    src/ucp/model/estimate.c \
    src/ucp/model/model.c src/ucp/model/model.h \
    src/ucp/model/protocols.h \
    src/ucp/model/stripe.c

lib_LTLIBRARIES += libucp.la
libucp_la_SOURCES = \
    src/ucp/am/am.c src/ucp/am/am.h \
    src/ucp/channel/bytestream.c \
    src/ucp/channel/channel.h \
    src/ucp/channel/open.c \
    src/ucp/channel/packets.c \
    src/ucp/channel/receive.c \
    src/ucp/channel/replay.c \
    src/ucp/channel/send.c \
    src/ucp/channel/state.h \
    src/ucp/channel/transfer.c src/ucp/channel/transfer.h \
    src/ucp/connect/close.c \
    src/ucp/connect/connect.h \
    src/ucp/connect/hello.c \
    src/ucp/connect/listener.c \
    src/ucp/connect/pair.c \
    src/ucp/connect/socket.c src/ucp/connect/socket.h \
    src/ucp/connect/state.h \
    src/ucp/context/config.c \
    src/ucp/context/context.h \
    src/ucp/context/domain.c \
    src/ucp/context/resources.c \
    src/ucp/core/backlog.c src/ucp/core/backlog.h \
    src/ucp/core/device.c src/ucp/core/device.h \
    src/ucp/core/ep.c src/ucp/core/ep.h \
    src/ucp/core/feature.h \
    src/ucp/core/inherit.c \
    src/ucp/core/lane.c src/ucp/core/lane.h \
    src/ucp/core/lane_config.h \
    src/ucp/core/lane_select.c \
    src/ucp/core/progress.c \
    src/ucp/core/queue.c src/ucp/core/queue.h \
    src/ucp/core/request.c src/ucp/core/request.h \
    src/ucp/core/tables.c src/ucp/core/tables.h \
    src/ucp/core/tables_print.c \
    src/ucp/core/unused_rdma.c \
    src/ucp/core/wakeup.c \
    src/ucp/core/worker.h \
    src/ucp/front/address.c \
    src/ucp/front/compat.c \
    src/ucp/front/context.c \
    src/ucp/front/describe.c \
    src/ucp/front/device.c \
    src/ucp/front/ep.c \
    src/ucp/front/explain.c \
    src/ucp/front/features.c \
    src/ucp/front/front.h \
    src/ucp/front/request.c \
    src/ucp/front/worker.c \
    src/ucp/mem/copier.c src/ucp/mem/copier.h \
    src/ucp/mem/data.c src/ucp/mem/data.h \
    src/ucp/mem/device_atomic.c src/ucp/mem/device_atomic.h \
    src/ucp/mem/memory_type.c src/ucp/mem/memory_type.h \
    src/ucp/mem/region.c src/ucp/mem/region.h \
    src/ucp/mem/rkey.c src/ucp/mem/rkey.h \
    src/ucp/mem/stage.c src/ucp/mem/stage.h \
    src/ucp/proto/budget.c \
    src/ucp/proto/credit.c \
    src/ucp/proto/desc.c src/ucp/proto/desc.h \
    src/ucp/proto/eager.c \
    src/ucp/proto/flow.h \
    src/ucp/proto/message.c src/ucp/proto/message.h \
    src/ucp/proto/protocol.h \
    src/ucp/proto/rndv.c src/ucp/proto/rndv.h \
    src/ucp/proto/rndv_am.c \
    src/ucp/proto/rndv_both.c \
    src/ucp/proto/rndv_get.c \
    src/ucp/proto/rndv_gpu.c \
    src/ucp/proto/rndv_put.c \
    src/ucp/rma/atomic.c \
    src/ucp/rma/by_device.c \
    src/ucp/rma/by_gpu.c \
    src/ucp/rma/by_message.c \
    src/ucp/rma/choose.c \
    src/ucp/rma/fence.c \
    src/ucp/rma/flush.c \
    src/ucp/rma/kernel.c \
    src/ucp/rma/list.c \
    src/ucp/rma/mapped.c src/ucp/rma/mapped.h \
    src/ucp/rma/nic_atomic.c \
    src/ucp/rma/op.c \
    src/ucp/rma/put_get.c \
    src/ucp/rma/rma.h \
    src/ucp/rma/signal.c \
    src/ucp/rma/signal_wait.c \
    src/ucp/rma/target.c \
    src/ucp/stream/stream.c src/ucp/stream/stream.h \
    src/ucp/tag/match.c src/ucp/tag/match.h \
    src/ucp/tag/tag.c src/ucp/tag/tag.h \
    src/ucp/tag/unexpected.c src/ucp/tag/unexpected.h \
    src/ucp/wire/address.c src/ucp/wire/address.h \
    src/ucp/wire/frame.h \
    src/ucp/wire/message.h \
    src/ucp/wire/rkey.h \
    src/ucp/wire/seal.c src/ucp/wire/seal.h
libucp_la_LIBADD  = libucp_model.la libucs_private.la libuct.la libucs.la
libucp_la_LDFLAGS = $(library_ldflags) -Wl,--version-script=$(srcdir)/src/ucp/libucp.map
EXTRA_libucp_la_DEPENDENCIES = src/ucp/libucp.map
EXTRA_DIST += src/ucp/libucp.map

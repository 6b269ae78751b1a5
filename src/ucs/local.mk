lib_LTLIBRARIES    += libucs.la
noinst_LTLIBRARIES += libucs_private.la
EXTRA_DIST         += src/ucs/libucs.map

public_headers += \
    src/ucs/async/async_fwd.h \
    src/ucs/config/global_opts.h \
    src/ucs/config/types.h \
    src/ucs/datastruct/callbackq.h \
    src/ucs/datastruct/callbackq_compat.h \
    src/ucs/datastruct/linear_func.h \
    src/ucs/datastruct/list.h \
    src/ucs/debug/log_def.h \
    src/ucs/memory/memory_type.h \
    src/ucs/stats/stats_fwd.h \
    src/ucs/sys/compiler_def.h \
    src/ucs/sys/event_set.h \
    src/ucs/sys/topo/base/topo.h \
    src/ucs/time/time_def.h \
    src/ucs/type/cpu_set.h \
    src/ucs/type/status.h \
    src/ucs/type/thread_mode.h

# Containers that fast paths use. They have no global state, so each library links a hidden copy
# and calls it directly. The copy also holds the check of same_build.h.
libucs_private_la_CFLAGS  = $(AM_CFLAGS) -fvisibility=hidden
libucs_private_la_SOURCES = \
    src/ucs/datastruct/hash.c src/ucs/datastruct/hash.h \
    src/ucs/datastruct/idtable.c src/ucs/datastruct/idtable.h \
    src/ucs/datastruct/pool.c src/ucs/datastruct/pool.h \
    src/ucs/sys/same_build.c src/ucs/sys/same_build.h

# Stateless code that the tools also compile, since they can run on UCX's libucs, which lacks it.
ucs_sources_for_tools = \
    src/ucs/config/machine.c src/ucs/config/machine.h \
    src/ucs/config/value.c src/ucs/config/value.h \
    src/ucs/sys/sys.c src/ucs/sys/sys.h

libucs_la_CPPFLAGS = $(AM_CPPFLAGS) -DUCS_CONFIG_DIR='"$(sysconfdir)/ucx"'
libucs_la_SOURCES  = $(ucs_sources_for_tools) \
    src/ucs/arch/cpu.h \
    src/ucs/async/alarm.c src/ucs/async/alarm.h \
    src/ucs/async/async.c \
    src/ucs/async/listener.c src/ucs/async/listener.h \
    src/ucs/async/watch.c src/ucs/async/watch.h \
    src/ucs/config/file.c src/ucs/config/file.h \
    src/ucs/config/global_opts.c \
    src/ucs/config/settings.c src/ucs/config/settings.h \
    src/ucs/config/unused.c src/ucs/config/ucx_names.h \
    src/ucs/datastruct/callbackq.c \
    src/ucs/datastruct/curve.h \
    src/ucs/datastruct/span.h \
    src/ucs/debug/box.c src/ucs/debug/box.h \
    src/ucs/debug/log.c src/ucs/debug/log.h src/ucs/debug/log_file.h \
    src/ucs/sys/compiler.h \
    src/ucs/sys/fork.c src/ucs/sys/fork.h \
    src/ucs/sys/identity.c \
    src/ucs/sys/memory_limit.c \
    src/ucs/sys/numa.c src/ucs/sys/numa.h \
    src/ucs/sys/rdma.c src/ucs/sys/rdma.h \
    src/ucs/sys/socket.c src/ucs/sys/socket.h \
    src/ucs/sys/topo/base/topo.c \
    src/ucs/time/time.h \
    src/ucs/type/names.c

# libucs is never unloaded, since the async thread may still be exiting at the last dlclose().
libucs_la_LDFLAGS = $(library_ldflags) -Wl,-z,nodelete \
                    -Wl,--version-script=$(srcdir)/src/ucs/libucs.map
libucs_la_LIBADD  = -ldl $(NUMA_LIBS)
EXTRA_libucs_la_DEPENDENCIES = src/ucs/libucs.map

include src/ucs/compat/local.mk
include src/ucs/memory/local.mk

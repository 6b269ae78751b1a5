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

# What needs no process-wide state. Each user links a hidden copy, and libucs.la with it.
libucs_private_la_CFLAGS  = $(AM_CFLAGS) -fvisibility=hidden -DUCS_CONFIG_DIR='"$(sysconfdir)/ucx"'
libucs_private_la_LIBADD  = -ldl $(NUMA_LIBS)
libucs_private_la_SOURCES = \
    src/ucs/arch/cpu.h \
    src/ucs/async/alarm.c src/ucs/async/alarm.h \
    src/ucs/async/listener.c src/ucs/async/listener.h \
    src/ucs/async/watch.c src/ucs/async/watch.h \
    src/ucs/config/file.c src/ucs/config/file.h \
    src/ucs/config/machine.c src/ucs/config/machine.h \
    src/ucs/config/settings.c src/ucs/config/settings.h \
    src/ucs/config/unused.c src/ucs/config/ucx_names.h \
    src/ucs/config/value.c src/ucs/config/value.h \
    src/ucs/datastruct/curve.h \
    src/ucs/datastruct/hash.c src/ucs/datastruct/hash.h \
    src/ucs/datastruct/idtable.c src/ucs/datastruct/idtable.h \
    src/ucs/datastruct/pool.c src/ucs/datastruct/pool.h \
    src/ucs/debug/log.h \
    src/ucs/sys/compiler.h \
    src/ucs/sys/fork.c src/ucs/sys/fork.h \
    src/ucs/sys/memory_limit.c \
    src/ucs/sys/numa.c src/ucs/sys/numa.h \
    src/ucs/sys/rdma.c src/ucs/sys/rdma.h \
    src/ucs/sys/socket.c src/ucs/sys/socket.h \
    src/ucs/sys/sys.c src/ucs/sys/sys.h \
    src/ucs/time/time.h

libucs_la_SOURCES = \
    src/ucs/async/async.c \
    src/ucs/config/global_opts.c \
    src/ucs/datastruct/callbackq.c \
    src/ucs/debug/log.c src/ucs/debug/log_file.h \
    src/ucs/sys/topo/base/topo.c \
    src/ucs/type/names.c

# Never unloaded: the async thread may still be on its way out when the last user lets go.
libucs_la_LDFLAGS = $(library_ldflags) -Wl,-z,nodelete \
                    -Wl,--version-script=$(srcdir)/src/ucs/libucs.map
libucs_la_LIBADD  = libucs_private.la $(NUMA_LIBS)
EXTRA_libucs_la_DEPENDENCIES = src/ucs/libucs.map

include src/ucs/compat/local.mk
include src/ucs/memory/local.mk

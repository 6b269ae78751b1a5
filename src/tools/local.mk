bin_PROGRAMS       += ucx_info ucx_perftest
noinst_LTLIBRARIES += libtools.la

libtools_la_CFLAGS  = $(AM_CFLAGS) -fvisibility=hidden
libtools_la_SOURCES = src/tools/domains.c src/tools/domains.h src/uct/cuda/driver.c \
    $(ucs_sources_for_tools)

# A RUNPATH rather than an RPATH, so that LD_LIBRARY_PATH can still put another UCX under the tools.
# It comes before the absolute path that libtool adds, so a prefix can be moved or copied.
tools_libdir  = $(shell realpath --canonicalize-missing --no-symlinks \
                                 --relative-to='$(bindir)' '$(libdir)')
tools_ldflags = -Wl,--enable-new-dtags -Wl,-rpath,'$$ORIGIN/$(tools_libdir)'
tools_ldadd   = libtools.la libucp.la libuct.la libucs.la -ldl

ucx_perftest_LDFLAGS = $(tools_ldflags)
ucx_perftest_LDADD   = $(tools_ldadd)
ucx_perftest_SOURCES = \
    src/tools/perftest/batch.c src/tools/perftest/batch.h \
    src/tools/perftest/fail.c src/tools/perftest/fail.h \
    src/tools/perftest/gpu.c src/tools/perftest/gpu.h \
    src/tools/perftest/link.c src/tools/perftest/link.h \
    src/tools/perftest/loops.h \
    src/tools/perftest/main.c \
    src/tools/perftest/meter.c src/tools/perftest/meter.h \
    src/tools/perftest/options.c src/tools/perftest/options.h \
    src/tools/perftest/params.c src/tools/perftest/params.h \
    src/tools/perftest/payload.c \
    src/tools/perftest/report.c src/tools/perftest/report.h \
    src/tools/perftest/run.c src/tools/perftest/run.h \
    src/tools/perftest/socket.c src/tools/perftest/socket.h \
    src/tools/perftest/tests.c src/tools/perftest/tests.h \
    src/tools/perftest/ucp_driver.c src/tools/perftest/ucp_driver.h \
    src/tools/perftest/ucp_ops.c \
    src/tools/perftest/uct_driver.c

ucx_info_LDFLAGS = $(tools_ldflags)
ucx_info_LDADD   = $(tools_ldadd)
ucx_info_SOURCES = \
    src/tools/info/calibrate.c \
    src/tools/info/config.c \
    src/tools/info/devices.c \
    src/tools/info/doctor.c src/tools/info/doctor.h \
    src/tools/info/doctor_gpu.c \
    src/tools/info/doctor_host.c \
    src/tools/info/doctor_ipc.c \
    src/tools/info/doctor_network.c \
    src/tools/info/explain.c \
    src/tools/info/info.h \
    src/tools/info/main.c \
    src/tools/info/system.c \
    src/tools/info/timing.c src/tools/info/timing.h \
    src/tools/info/ucp.c
nodist_ucx_info_SOURCES = ucx_info_build.c

# What ucx_info -v and -b say about the build.
ucx_info_build.c: config.h config.status
	$(AM_V_GEN){ \
	    echo 'const char info_configure_arguments[] ='; \
	    ./config.status --config | sed "s/'//g"'; s/["\\]/\\&/g; s/.*/"&"/'; \
	    echo '; const char *const info_build_macros[][2] = {'; \
	    sed -n 's/["\\]/\\&/g; s/^#define \([^ ]*\) *\(.*\)/{"\1", "\2"},/p' config.h; \
	    echo '{0}};'; \
	} >$@

dist_man1_MANS = docs/man/ucx_info.1 docs/man/ucx_perftest.1

CLEANFILES += ucx_info_build.c
EXTRA_DIST += test/behaviour/tools/run test/behaviour/tools/faults.c test/behaviour/tools/gpu.sh

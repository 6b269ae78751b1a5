# The registration cache. It has state, and one user in a process: the RDMA module.
noinst_LTLIBRARIES += libucs_regcache.la
libucs_regcache_la_CFLAGS  = $(AM_CFLAGS) -fvisibility=hidden
libucs_regcache_la_SOURCES = \
    src/ucs/memory/regcache.c src/ucs/memory/regcache.h \
    src/ucs/memory/unmap.c src/ucs/memory/unmap.h

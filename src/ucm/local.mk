lib_LTLIBRARIES += libucm.la
public_headers  += src/ucm/api/ucm.h
EXTRA_DIST      += src/ucm/libucm.map

libucm_la_SOURCES = src/ucm/calls.c src/ucm/event.c src/ucm/event.h
libucm_la_LDFLAGS = $(library_ldflags) -Wl,--version-script=$(srcdir)/src/ucm/libucm.map
libucm_la_LIBADD  = -ldl
EXTRA_libucm_la_DEPENDENCIES = src/ucm/libucm.map

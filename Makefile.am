# One make for the whole tree. Each directory lists its own files in a local.mk.
ACLOCAL_AMFLAGS = -I build-aux

WARNINGS    = -Wall -Wextra -Wno-unused-parameter $(WERROR)
AM_CPPFLAGS = -D_GNU_SOURCE -include config.h -I$(top_srcdir)/src
AM_CFLAGS   = -std=gnu11 -pthread $(WARNINGS) -fno-semantic-interposition -fno-plt
AM_CXXFLAGS = -std=gnu++17 -pthread $(WARNINGS)

# Installed files look for our libraries relative to themselves, ahead of any system UCX.
library_ldflags = -version-info 0:0:0 -Wl,--no-undefined -Wl,-Bsymbolic-functions \
                  -Wl,-rpath,'$$ORIGIN'

lib_LTLIBRARIES    =
noinst_LTLIBRARIES =
check_LTLIBRARIES  =
bin_PROGRAMS       =
check_PROGRAMS     =
CLEANFILES         =
EXTRA_DIST         =

# Installed headers keep their path below src/.
public_headers =

include src/ucs/local.mk
include src/ucm/local.mk
include src/uct/local.mk
include src/ucp/local.mk
include src/tools/local.mk
include test/model/local.mk
include test/cuda/local.mk
include test/gpu/local.mk
include test/roce/local.mk
include test/gtest/local.mk
include contrib/package/local.mk

# A first sign of life. contrib/test runs the tests.
check-local: ucx_perftest
	UCX_TLS=sm timeout 60 ./ucx_perftest -l -t tag_bw -s 100000 -n 20 -w 2 -V

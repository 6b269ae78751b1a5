# For test/roce/with-alias. The -rpath makes libtool build a shared library; it is not installed.
if HAVE_RDMA
check_LTLIBRARIES += test/roce/libalias.la
test_roce_libalias_la_SOURCES = test/roce/alias.c
test_roce_libalias_la_LDFLAGS = -module -avoid-version -rpath /nowhere
endif

AC_PREREQ([2.69])
AC_INIT([Laneway], [0.1.0], [], [laneway])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([build-aux])
AC_CONFIG_HEADERS([config.h])
AM_INIT_AUTOMAKE([foreign subdir-objects no-define tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

: "${CFLAGS=-O2 -g}"
: "${CXXFLAGS=-O1}"
AC_PROG_CC
AC_PROG_CXX
AM_PROG_AR
LT_INIT([disable-static dlopen pic-only])
# The libraries find each other through $ORIGIN. libtool would put the absolute libdir before it,
# and a copied prefix would then load the libraries of the original.
hardcode_into_libs=no

AC_ARG_ENABLE([werror],
    [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
AS_IF([test "x$enable_werror" = xyes], [AC_SUBST([WERROR], [-Werror])])

AC_ARG_ENABLE([assertions],
    [AS_HELP_STRING([--enable-assertions], [check internal invariants, at some cost in speed])])
AS_IF([test "x$enable_assertions" = xyes],
    [AC_DEFINE([UCS_ASSERTIONS], [1], [Check internal invariants])])

AC_CHECK_HEADER([numa.h], [AC_CHECK_LIB([numa], [numa_distance], [AC_SUBST([NUMA_LIBS], [-lnuma])])])
AS_IF([test -n "$NUMA_LIBS"], [AC_DEFINE([HAVE_LIBNUMA], [1], [libnuma is installed])])

AC_ARG_WITH([verbs],
    [AS_HELP_STRING([--without-verbs], [leave out the RDMA transports even if rdma-core is there])])
have_rdma=no
AS_IF([test "x$with_verbs" != xno],
    [AC_CHECK_HEADER([infiniband/mlx5dv.h],
        [AC_CHECK_LIB([mlx5], [mlx5dv_init_obj], [have_rdma=yes], [], [-libverbs])])])
AS_IF([test "x$with_verbs" = xyes && test $have_rdma = no],
    [AC_MSG_ERROR([--with-verbs needs rdma-core (libibverbs and libmlx5) with its headers])])
AM_CONDITIONAL([HAVE_RDMA], [test $have_rdma = yes])

AC_LANG_PUSH([C++])
AC_CHECK_HEADER([gtest/gtest.h], [have_gtest=yes], [have_gtest=no], [/* alone */])
AC_LANG_POP([C++])
AM_CONDITIONAL([HAVE_GTEST], [test $have_gtest = yes])

AC_CONFIG_FILES([Makefile])
AC_OUTPUT
AC_MSG_NOTICE([RDMA transports: $have_rdma; googletest: $have_gtest])

if HAVE_GTEST
check_PROGRAMS += test/gtest/test_proto

test_gtest_test_proto_SOURCES = test/gtest/proto/adapt.cc test/gtest/proto/lanes.h test/gtest/proto/model.cc
test_gtest_test_proto_LDADD   = libucp_model.la -lgtest_main -lgtest
endif

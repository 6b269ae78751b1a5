include test/gtest/ucs/local.mk
include test/gtest/uct/local.mk
include test/gtest/ucp/local.mk
include test/gtest/proto/local.mk
include test/gtest/gpudirect/local.mk

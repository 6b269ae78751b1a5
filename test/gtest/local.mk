include test/gtest/ucs/local.mk

# Links the library's sources and every target into one program, with libFuzzer, ASan and UBSan.
# lib.sh runs this in a folder of its own.
top := $(abspath $(dir $(lastword $(MAKEFILE_LIST)))../..)

CC       = clang
CPPFLAGS = -D_GNU_SOURCE -DUCS_ASSERTIONS=1 -include $(CONFIG_H) -I$(top)/src -MMD -MP
CFLAGS   = -std=gnu11 -pthread $(OPTIMIZE) -gline-tables-only -fno-omit-frame-pointer \
           -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all
LDLIBS   = -lmlx5 -libverbs -lnuma -ldl

# See confine.c and rc.c.
wrapped = bind connect listen sendto open stat dlopen getifaddrs freeifaddrs \
          prctl process_vm_readv process_vm_writev uct_rc_handshake_qp_receive

# config.c holds file.c.
unused  = src/tools/% src/ucs/compat/% src/ucs/config/file.c
objects := $(patsubst %.c,%.o,$(filter-out $(unused),$(shell cd $(top) && find src test/fuzz -name '*.c')))

fuzzer: $(objects)
	$(CC) $(CFLAGS) -fsanitize=fuzzer $(wrapped:%=-Wl,--wrap=%) -o $@ $^ $(LDLIBS)

# The matcher leaves its nodes for their pool to free.
$(filter-out %/match.o,$(filter src/ucp/%,$(objects))): CPPFLAGS += -include $(top)/test/fuzz/pool.h

$(objects): %.o: $(top)/%.c
	@mkdir -p $(@D)
	$(CC) $(CPPFLAGS) $(CFLAGS) -c -o $@ $<

-include $(objects:.o=.d)

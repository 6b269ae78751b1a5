# Functions that only outside libraries call, mainly UCC. Laneway's own code must not use them.
public_headers += \
    src/ucs/config/parser.h \
    src/ucs/datastruct/mpool.h \
    src/ucs/datastruct/pgtable.h \
    src/ucs/profile/profile_defs.h \
    src/ucs/sys/string.h \
    src/ucs/sys/uid.h \
    src/ucs/type/class.h \
    src/ucs/type/spinlock.h

libucs_la_SOURCES += \
    src/ucs/compat/mpool.c \
    src/ucs/compat/objects.c \
    src/ucs/compat/parser.c \
    src/ucs/compat/parser_types.c \
    src/ucs/compat/pgtable.c \
    src/ucs/compat/string.c

# UCC's plugins call pow() without linking libm, since UCX's libucs brings it in.
libucs_la_LDFLAGS += -Wl,--push-state,--no-as-needed,-lm,--pop-state

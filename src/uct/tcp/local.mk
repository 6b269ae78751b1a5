libuct_la_SOURCES += \
    src/uct/tcp/tcp.h \
    src/uct/tcp/tcp_connect.c \
    src/uct/tcp/tcp_device.c \
    src/uct/tcp/tcp_exit.c \
    src/uct/tcp/tcp_flush.c \
    src/uct/tcp/tcp_iface.c \
    src/uct/tcp/tcp_queue.c \
    src/uct/tcp/tcp_queue.h \
    src/uct/tcp/tcp_rx.c \
    src/uct/tcp/tcp_silence.c \
    src/uct/tcp/tcp_socket.c \
    src/uct/tcp/tcp_tx.c \
    src/uct/tcp/tcp_wire.h

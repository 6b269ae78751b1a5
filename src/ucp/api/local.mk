public_headers += \
    src/ucp/api/device/ucp_host.h \
    src/ucp/api/ucp.h \
    src/ucp/api/ucp_compat.h \
    src/ucp/api/ucp_def.h \
    src/ucp/api/ucp_version.h \
    src/ucp/api/ucpx.h

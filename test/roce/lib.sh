# shellcheck shell=bash disable=SC2154 # $prefix and $scratch come from test/lib.sh
# ucx_perftest between two processes on the kernel's RDMA devices. Its own socket is on loopback.

# measures_on SERVER_PORT CLIENT_PORT TEST SIZE COUNT: with payloads checked, and no transport but
# $UCX_TLS. Leaves the output in $log.
measures_on() {
    local port=13337 server server_options=() client_options=()
    while listens $$ $port; do port=$((port + 1)); done
    local perftest=("$prefix/bin/ucx_perftest" -p "$port" -t "$3" -s "$4" -n "$5" -w 2 -V "${@:6}")
    if [[ $3 != tag_* && $3 != ucp_* && $3 != stream_* ]]; then
        server_options=(-x "$UCX_TLS" -d "$1") client_options=(-x "$UCX_TLS" -d "$2")
    fi

    log=$scratch/perftest.log
    : >"$log"
    trap 'cat "$log"' EXIT
    UCX_NET_DEVICES=$1 "${perftest[@]}" "${server_options[@]}" >>"$log" 2>&1 &
    server=$!
    await_listener $server $port
    UCX_NET_DEVICES=$2 "${perftest[@]}" "${client_options[@]}" 127.0.0.1 >>"$log" 2>&1
    wait $server
    contains "$log" '^Final: +[1-9]'
    fails grep -E 'UCX +(ERROR|FATAL|WARN)' "$log"
}

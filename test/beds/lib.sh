# shellcheck shell=bash disable=SC2154 # $top and $scratch come from test/lib.sh
# For checks that run on the private hosts of test/beds/hosts, and then read its counters.

device=()

# Gives the rest of this check a software mlx5 device, and no other.
use_model() {
    [ -e "${LANEWAY_BUILD:-}/test/model/.libs/libmlx5_model.so" ] ||
        cannot_run "the mlx5 model is not built in LANEWAY_BUILD"
    device=("$top/test/model/with-model")
    export UCX_NET_DEVICES=mlx5_0:1 MLX5_MODEL_COUNTS=$scratch/counts
    : >"$MLX5_MODEL_COUNTS"
}

# model_count NAME...: the sum of these counts over all processes.
model_count() {
    awk -v names=" $* " 'index(names, " " $1 " ") { sum += $2 } END { printf "%.0f\n", sum }' \
        "$MLX5_MODEL_COUNTS"
}

# on_bed HOSTS COMMAND...: also keeps the output in $log.
on_bed() {
    log=$scratch/bed.log
    "$top/test/beds/hosts" "$1" "${device[@]}" "${@:2}" 2>&1 | tee "$log"
}

# bytes_sent LINK: by host-a, in the latest run.
bytes_sent() {
    sed -n "s/^$1 sent \([0-9]*\) bytes$/\1/p" "$log"
}

# expect NUMBER COMPARISON NUMBER WHAT
expect() {
    test "$1" "$2" "$3" || fail "$4: expected $1 $2 $3"
}

# measures HOSTS SERVER_HOST PERFTEST ARGUMENT...: a server and a client get to a result.
measures() {
    on_bed "$1" "$top/test/beds/pair" "${@:2}" -w 10 -V
    contains "$log" '^Final: +[1-9]'
    fails grep -E 'UCX +(ERROR|FATAL|WARN)' "$log"
}

# shellcheck shell=bash
# What `run` and `fuzz` share. They set $top, and LANEWAY_BUILD to a build that has the model.

# shellcheck disable=SC2034,SC2154
targets=(address key tcp shm rc config) work=$LANEWAY_BUILD/fuzz corpus=$top/test/fuzz/corpus

# build_fuzzer OPTIMIZE
build_fuzzer() {
    mkdir -p "$work" &&
        make -s -j "${JOBS:-$(nproc)}" -C "$work" -f "$top/test/fuzz/Makefile" CONFIG_H=../config.h \
            OPTIMIZE="$1"
}

# fuzzer TARGET ARGUMENT...: the arguments are libFuzzer's.
fuzzer() (
    local model=()
    [ "$1" != rc ] || model=("$top/test/model/with-model")
    cd "$work" &&
        FUZZ_TARGET=$1 MLX5_MODEL_QUIET=1 exec "${model[@]}" ./fuzzer -timeout=0 -max_len=1024 \
            -entropic=0 -malloc_limit_mb=2000000000 -artifact_prefix="$work/$1-" "${@:2}"
)

# fill TARGET FOLDER: with new seeds, and with the corpus, which has an input on each line,
# in base64. After a space comes the fault that it once found.
fill() {
    local line count=0
    mkdir -p "$2" && FUZZ_SEEDS=$2 fuzzer "$1" || return
    while read -r line _; do
        count=$((count + 1))
        base64 -d <<<"$line" >"$2/kept-$count" || return
    done <"$corpus/$1.txt"
}

# shellcheck shell=bash disable=SC2154 # `run` reads this file, and has the variables and functions
# The tools on GPU memory, with the software CUDA driver.

# on_gpus COMMAND...: as test/cuda/with-cuda, but the command may be a function.
on_gpus() {
    local libraries=${LANEWAY_BUILD:-}/test/cuda/.libs
    [ -e "$libraries/libcuda.so.1" ] || cannot_run "the software CUDA driver is not built"
    unset CUDA_VISIBLE_DEVICES "${!CUDA_MODEL_@}"
    CUDA_MODEL_DIR=$(mktemp -d "$scratch/gpus.XXXXXX")
    export CUDA_MODEL_DIR CUDA_MODEL_COUNTS=$CUDA_MODEL_DIR.counts LD_LIBRARY_PATH=$libraries
    export cuda_libraries=$libraries
    "$@"
    fails grep -s ' misuses=[1-9]' "$CUDA_MODEL_COUNTS"
}

# driver_count NAME: the sum over the processes that have ended.
driver_count() {
    tr ' ' '\n' <"$CUDA_MODEL_COUNTS" | awk -F = -v name="$1" '$1 == name { sum += $2 } END { print sum + 0 }'
}

# runs_batch TRANSPORTS ARGUMENT...: every line of the file `lines` ends with a row.
runs_batch() {
    local place=()
    [ "$1" != self ] || place=(-l)
    UCX_TLS=$1,cuda runs "${place[@]}" -b lines -n 4 -w 1 -v "${@:2}"
    diff <(cut -d ' ' -f 1 lines) <(awk -F , '$2 == 4 { print $1 }' client.out)
}

# every_test_verifies TRANSPORTS MEMORY
every_test_verifies() {
    local test
    for test in $(tests_of UCP); do
        if [[ $test =~ add|swap ]]; then
            printf '%s\n' "$test -t $test -s 4" "$test -t $test -s 8"
        else
            printf '%s\n' "$test -t $test -s 13" "$test -t $test -s 70001"
        fi
    done >lines
    runs_batch "$1" -m "$2" -V
}

gpu_options_work() {
    cat >lines <<'END'
pieces -t tag_bw -D iov,iov -s 5,30000,3:2 -i 30032 -V
list -t ucp_put_lat -D sgl -s 9:4 -i 64 -z -V
scatter -t ucp_am_bw -D iov,iov -s 3:5 -i 8 -V
in-place -t stream_lat -r recv_data -s 70k -V
handles -t ucp_get -s 20k -z -V -m host,cuda
sleep -t tag_lat -E sleep -s 20k -V
marker -t ucp_put_lat
signal -t ucp_put_signal_lat
copy -t ucp_am_lat -y
END
    runs_batch sm -m cuda
    runs -l -t tag_bw -m cuda -T 2 -n 4 -V
}

# As in UCX, the first type is that of the buffer which is passed to the call, even for a get.
types_are_placed() {
    local types
    runs -t ucp_get -m cuda-managed,cuda -n 1
    contains server.out '^\| Send memory: +cuda-managed +\|$'
    contains server.out '^\| Recv memory: +cuda +\|$'
    for types in 'tag_bw cuda,host from cuda' 'ucp_get cuda-managed,cuda into cuda-managed'; do
        read -ra types <<<"$types"
        UCX_PROTO_INFO=used runs -l -t "${types[0]}" -m "${types[1]}" -s 20k -n 1
        contains client.out " ${types[2]} ${types[3]} memory"
    done
}

# gpu_tables TRANSPORTS TEST COPIES PATTERN...: the table is shown, and the driver does as it says.
gpu_tables() {
    local pattern
    UCX_TLS=$1 UCX_PROTO_INFO=y runs -t "$2" -m cuda -s 100k -n 3 -w 0
    grep -E -A 6 ' (from|into) cuda memory' client.out >tables
    for pattern in "${@:4}"; do
        contains tables "$pattern"
    done
    [ "$(driver_count ipc_copies)" = "$3" ] || fail "$(cat "$CUDA_MODEL_COUNTS")"
}

needs_a_gpu() {
    CUDA_MODEL_GPUS=0 refused "cuda memory needs a GPU, but cuInit failed" -t tag_lat -m host,cuda
    CUDA_MODEL_MEMORY_MB=4 refused "allocate the buffers.*cuMemAlloc" -l -t tag_lat -m cuda -s 8m
    UCX_TLS=self refused "leaves out cuda_copy" -l -t tag_lat -m cuda
}

gpu_tools_run_on_stock() {
    [ -e "${STOCK_UCX_PREFIX:-/nowhere}/lib/ucx/libuct_cuda.so" ] ||
        cannot_run "stock UCX 1.22 with CUDA is not installed"
    export LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$STOCK_UCX_PREFIX/lib
    printf '%s\n' 'tag -t tag_bw -s 70k' 'put -t ucp_put_lat' 'get -t ucp_get' >lines
    runs_batch sm -m cuda -V
    UCX_TLS=self,cuda refused "no atomics on cuda memory" -l -t ucp_fadd -m cuda
    [ "$(transports_shown -t cuda_copy)" = cuda_copy ]
}

# NIXL and UCXX set these, by variables or by ucp_config_modify().
clients_settings_are_accepted() {
    local settings=(RC_GDA_NUM_CHANNELS=4 MAX_HCA_PER_GPU=auto MEMTYPE_CACHE=n RNDV_THRESH=8192
        RNDV_FRAG_MEM_TYPE=cuda CUDA_COPY_MAX_REG_RATIO=1.0)
    needs python3
    python3 - "$prefix/lib/libucp.so.0" "${settings[@]}" >shown 2>&1 <<'END' || fail "$(cat shown)"
import ctypes, sys
ucp, config, context = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), ctypes.c_void_p()
assert ucp.ucp_config_read(None, None, ctypes.byref(config)) == 0
for setting in sys.argv[2:]:
    assert ucp.ucp_config_modify(config, *setting.encode().split(b"=")) == 0, setting
tags_only = (ctypes.c_uint64 * 16)(1, 1)
assert ucp.ucp_init_version(1, 22, tags_only, config, ctypes.byref(context)) == 0
ucp.ucp_cleanup(context)
END
    fails grep . shown
    export "${settings[@]/#/UCX_}"
    verifies 4 -t ucp_am_bw -m cuda -s 8k
}

# gpus_cross_rdma WITH-MODEL: the server is started within the fabric too.
gpus_cross_rdma() {
    printf '%s\n' 'tag -t tag_bw -s 1m' 'put -t ucp_put_lat -s 100k' 'get -t ucp_get -s 100k' \
        'add -t ucp_fadd' 'signal -t ucp_put_signal_lat -s 100k' >lines
    UCX_TLS=rc,cuda_copy UCX_NET_DEVICES=mlx5_0:1 UCX_PROTO_INFO=used MLX5_MODEL_PEERMEM=1 "$@" bash -c \
        "'$perftest' >server.out & '$perftest' 127.0.0.1 -b lines -m cuda -n 4 -w 0 -V -v && wait \$!" >client.out
    [ "$(grep -cE '^[a-z]+, +4,' client.out)" = 5 ] || fail "$(cat client.out)"
    fails grep -E 'UCX +(ERROR|WARN)' client.out server.out
    grep -E -A 6 ' (from|into) cuda memory' client.out >tables
    contains tables 'inf \| rendezvous zero-copy .*\| rc_mlx5/mlx5_0:1 +\|'
    contains tables 'inf \| one-sided zero-copy +\| rc_mlx5/mlx5_0:1 +\|'
}

for pair in self/cuda sm/cuda sm/host,cuda sm/cuda,host sm/cuda-managed tcp/cuda; do
    check "GPU: every UCP test with -m ${pair#*/} over ${pair%/*}" 60 \
        on_gpus every_test_verifies "${pair%/*}" "${pair#*/}"
done
check "GPU: tests run over GPUDirect RDMA" 60 on_gpus on_model gpus_cross_rdma
check "GPU: lists, handles, sleep and threads" 60 on_gpus gpu_options_work
check "GPU: -m SEND,RECV places the buffers" 20 on_gpus types_are_placed
check "GPU: -V finds a lost get" 20 on_gpus finds_fault "byte . of payload 4 " -t ucp_get -m cuda
check "GPU: -V finds a wrong result" 20 on_gpus finds_fault "byte 0 of result 4 " -l -t ucp_swap -m cuda
check "GPU: a missing, full or excluded GPU is named" 20 on_gpus needs_a_gpu
check "GPU: the tools run on stock UCX" 60 on_gpus gpu_tools_run_on_stock
check "GPU: the settings of NIXL and UCXX are accepted" 20 on_gpus clients_settings_are_accepted
# The fourth copy is the server's short reply.
check "GPU: the tables show IPC for messages" 20 on_gpus gpu_tables sm,cuda tag_bw 4 \
    ' 0[ .].* eager .*\| shm/memory, staged by cuda_copy' 'inf \| rendezvous, the GPU .*\| cuda_ipc/cuda'
check "GPU: the tables show IPC for gets" 20 on_gpus gpu_tables sm,cuda ucp_get 3 \
    '0\.\.inf \| copied by the GPU +\| cuda_ipc/cuda'
check "GPU: the tables show staging without IPC" 20 on_gpus gpu_tables tcp,cuda_copy ucp_put_bw 0 \
    '0\.\.inf \| by message +\| tcp/lo, staged by cuda_copy'

# ---- ucx_info ----

info_lists_gpus() {
    shows "-d -t cuda_copy" '^# Memory domain: cuda_cpy$' '^#      Transport: cuda_copy$' \
        '^#         Device: cuda$' '^#           Type: accelerator$' 'cuda-managed \(access,alloc,detect\)'
    [ "$(transports_shown -D shm)" = "cma cuda_ipc shm" ]
    [ "$(driver_count cuDevicePrimaryCtxRetain)" = 0 ]
    CUDA_MODEL_GPUS=0 shows -d 'Transport: shm'
    fails grep -i cuda shown
}

# chooses ARGUMENTS PATTERN
chooses() {
    shows "--explain $1"
    grep -A 1 CHOSEN shown >found || fail "$(cat shown)"
    contains found "$2"
}

info_explains_gpu_memory() {
    chooses "tag,cuda 1m -P intra" ': cuda_ipc/cuda$'
    chooses "get,cuda,memh,fast 1m" ': cuda_copy/cuda$'
    contains shown 'into registered cuda memory'
    chooses "tag,cuda 8 -P intra" ': cuda_ipc/cuda$'
    chooses "tag,cuda,fast 8 -P intra" 'eager.*: shm/memory, staged by cuda_copy$'
    chooses "put,cuda-managed 1m -P intra" ': shm/memory, staged by cuda_copy$'
    chooses "put,cuda 1m -P inter" ': tcp/lo, staged by cuda_copy$'
    UCX_TLS=self shows "--explain tag,cuda 1m" 'fails, since UCX_TLS leaves out cuda_copy'
    shows "--explain tag,rocm 1m" 'fails, since this host has no driver'
}

info_allocates_gpu_memory() {
    shows "-m 1m,cuda -u r" 'allocated 1M .* with: cuda_copy$' 'keys for: cuda_ipc$'
    shows "-m 1m,cuda-managed -u r" 'with: cuda_copy$' 'keys for:$'
    UCX_SHM_DEVICES=memory shows "-m 1m,cuda -u r" 'keys for:$'
    CUDA_MODEL_GPUS=0 info_refuses "no cuda memory here" -m 1m,cuda -u r
}

check "GPU: ucx_info -d" 20 on_gpus info_lists_gpus
check "GPU: ucx_info --explain" 20 on_gpus info_explains_gpu_memory
check "GPU: ucx_info -m" 20 on_gpus info_allocates_gpu_memory

# ---- ucx_info --doctor ----

# Spoilers for `examine`: a working network and the driver, and a GPU on the PCI bus.
# shellcheck disable=SC2016 # for the inner shell
readonly WITH_DRIVER='link eth0 192.0.2.1; LD_LIBRARY_PATH+=:$cuda_libraries' \
    WITH_CARD='d=$SYSFS_PATH/bus/pci/devices/0000:d1:00.0; mkdir -p $d
        echo 0x10de >$d/vendor; echo 0x030200 >$d/class'

doctor_is_content_with_gpus() {
    examine 0 "$WITH_DRIVER; $WITH_CARD"
    contains shown '^ok +GPU: the CUDA driver shows 2;'
    contains shown '^ok +GPU IPC: one process can copy'
    contains shown '^ok +peer access: '
    contains shown '^Problems: 0\. Warnings: 0\.$'
    [ "$(driver_count ipc_copies)" = 1 ]
}

doctor_is_content_without_gpus() {
    local setting
    for setting in CUDA_MODEL_GPUS=0 CUDA_MODEL_FAIL=cuInit:1:0:{34,999}; do
        examine 0 "$WITH_DRIVER; export $setting"
        contains shown '^ok +GPU: this host has no NVIDIA GPU$'
        contains shown '^Problems: 0\. Warnings: 0\.$'
    done
}

# doctor_tries_gpudirect WITH-MODEL
doctor_tries_gpudirect() {
    finds WARNING 'GPUDirect: mlx5_0 cannot reach GPU memory' nvidia_peermem "$WITH_DRIVER" "$@"
    export MLX5_MODEL_PEERMEM=1
    examine 0 "$WITH_DRIVER" "$@"
    contains shown '^ok +GPUDirect: mlx5_0 registers GPU memory$'
    MLX5_MODEL_GPU_PIN_LIMIT=1 finds WARNING 'GPUDirect: the trial on mlx5_0 .*BAR' nvidia_peermem \
        "$WITH_DRIVER" "$@"
    "$@" "$info" -d -t rc_mlx5 >shown
    contains shown 'memory types: .*cuda \(reg\)'
}

check "GPU: --doctor tries GPUDirect" 30 on_gpus on_model doctor_tries_gpudirect
check "GPU: --doctor finds nothing on a healthy host" 30 on_gpus doctor_is_content_with_gpus
check "GPU: --doctor finds nothing on a host without one" 30 on_gpus doctor_is_content_without_gpus
while IFS='|' read -r level finding cure spoiler; do
    check "GPU: --doctor finds $finding" 30 \
        on_gpus finds "$level" "$finding" "$cure" "$WITH_DRIVER; $WITH_CARD; $spoiler"
done <<'END'
WARNING|GPU: .* driver does not load|--gpus|: >/dev/shm/libcuda.so.1; LD_LIBRARY_PATH=/dev/shm:$LD_LIBRARY_PATH
PROBLEM|GPU: .*libcuda.so.1 is the toolkit's stub|LD_LIBRARY_PATH|export CUDA_MODEL_FAIL=cuInit:1:0:34
WARNING|GPU: .* shows none|CUDA_VISIBLE_DEVICES|export CUDA_VISIBLE_DEVICES=
PROBLEM|GPU: cuInit fails: .*999|nvidia-smi|export CUDA_MODEL_FAIL=cuInit:1:0:999
PROBLEM|GPU: cannot allocate GPU memory|full|export CUDA_MODEL_FAIL=cuMemAlloc:1:0:2
PROBLEM|GPU: Laneway's CUDA module is not loaded|libuct_cuda.so|mount -t tmpfs tmpfs $prefix/lib/laneway
WARNING|GPU: UCX_TLS leaves out cuda_copy|add cuda|export UCX_TLS=sm,tcp
WARNING|GPU IPC: cuda_ipc is not chosen|UCX_TLS|export UCX_TLS=^cuda_ipc
WARNING|GPU IPC: it fails .*cuIpcGetMemHandle|cuda_ipc|export CUDA_MODEL_FAIL=cuIpcGetMemHandle:1:0
WARNING|GPU IPC: it fails .*cuIpcOpenMemHandle|cuda_ipc|export CUDA_MODEL_FAIL=cuIpcOpenMemHandle:1:0
WARNING|peer access: 1 of 1 pairs|nvidia-smi topo|export CUDA_MODEL_PEER_ACCESS=0
END

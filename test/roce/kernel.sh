# shellcheck shell=bash disable=SC2154 # $cache comes from contrib/lib.sh
# Gets the kernel that test/roce/vm boots. It is Debian's, unpacked and not installed.

# add_module NAME: appends it to the list in ./order, behind the modules that it needs.
add_module() {
    local file needed
    file=$(find lib/modules -name "${1//[-_]/[-_]}.ko")
    [ -n "$file" ] || die "the kernel has no module $1"
    ! grep -qsx "$file" order || return 0
    for needed in $(tr '\0' '\n' <"$file" | sed -n 's/^depends=//p' | tr , ' '); do
        add_module "$needed"
    done
    echo "$file" >>order
}

# unpack_kernel PACKAGE_FILE MODULE...: leaves vmlinux, and modules/ in the order of loading.
unpack_kernel() {
    local file offset number=10
    dpkg-deb --fsys-tarfile "$1" | tar -x --wildcards './boot/vmlinuz-*' '*/kernel/'{crypto,lib,net}/ \
        '*/fs/'{9p,overlayfs,netfs,fscache}/ '*/drivers/'{virtio/,infiniband/core/,infiniband/sw/,net/veth.ko}
    for file in "${@:2}"; do
        add_module "$file"
    done
    mkdir modules
    while read -r file; do
        mv "$file" "modules/$((number++))-${file##*/}"
    done <order

    # An emulated processor would take seconds to decompress it.
    offset=$(LC_ALL=C grep -aboP -m 1 '\xfd7zXZ\x00' boot/vmlinuz-* | cut -d : -f 1 | sed -n 1p)
    xz -dc --single-stream < <(tail -c +$((offset + 1)) boot/vmlinuz-*) >vmlinux
    rm -rf "$1" boot lib order
}

# Prints the folder of the kernel, fetching it on first use. Status 77 means that apt has none.
roce_kernel() {
    local folder=$cache/roce-kernel work package
    local modules=(virtio_pci 9pnet_virtio 9p overlay veth crc32_generic rdma_rxe)
    if [ "$(cat "$folder/.modules" 2>/dev/null)" != "${modules[*]}" ]; then
        work=$folder.new
        rm -rf "$folder" "$work" && mkdir -p "$work/apt/partial" || return
        # The system's lists may name a kernel that has left the archive.
        local apt=(-o Dir::State::Lists="$work/apt" -o Dir::Cache="$work/apt")
        quietly timeout 120 apt-get "${apt[@]}" update || true
        package=$(apt-cache "${apt[@]}" depends linux-image-amd64 | sed -n 's/^ *Depends: //p')
        (cd "$work" && quietly timeout 300 apt-get "${apt[@]}" download "$package") || return 77
        (cd "$work" && rm -r apt && unpack_kernel ./*.deb "${modules[@]}" && [ -s vmlinux ]) || return
        echo "${modules[*]}" >"$work/.modules" && mv "$work" "$folder" || return
    fi
    echo "$folder"
}

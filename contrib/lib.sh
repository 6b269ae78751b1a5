# shellcheck shell=bash
# What the scripts in contrib share: getting packages and stock UCX, and building the checkout.

top=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)

cache=${XDG_CACHE_HOME:-${HOME:-$top/build}/.cache}/laneway

test_build=$top/build/test

# For CONFIG_SHELL. libtool starts a shell for each file, and takes less than half as long on dash.
fast_shell=$(command -v dash || echo "$BASH")

# shellcheck disable=SC2034 # for the scripts that source this one
build_packages=(gcc libc6-dev make autoconf automake libtool libnuma-dev)

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# quietly COMMAND...: shows the output only if the command fails.
quietly() {
    local output
    output=$("$@" 2>&1 </dev/null) || {
        printf '%s\n' "$output" | tail -n 100 >&2
        return 1
    }
}

# need_packages NAME...: installs those Debian packages that are missing. On other distributions it
# only prints their names.
need_packages() {
    local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get)
    if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
        echo "This needs what Debian packages as: $*" >&2
        return
    fi
    for package; do
        dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0

    echo "Installing ${missing[*]}" >&2
    [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
    apt+=(-y -o DPkg::Lock::Timeout=300)
    # One broken source fails the update, yet the others may have all that is needed.
    quietly "${apt[@]}" update || true
    quietly "${apt[@]}" install --no-install-recommends "${missing[@]}" ||
        die "could not install: ${missing[*]}"
}

# conda_prefix NAME PACKAGE...: prints where these conda-forge packages are, installing them on
# first use. Without micromamba it prints nothing.
conda_prefix() {
    local folder=$cache/$1
    shift
    if [ "$(cat "$folder/.packages" 2>/dev/null)" != "$*" ]; then
        command -v micromamba >/dev/null || return 0
        echo "Installing $* from conda-forge in $folder" >&2
        rm -rf "$folder"
        quietly timeout 600 micromamba create -y -p "$folder" -c conda-forge "$@" || return
        echo "$*" >"$folder/.packages"
    fi
    echo "$folder"
}

# arm64_sysroot PACKAGE...: prints where these Debian packages for arm64 are, unpacking them on first
# use. apt works in a private folder, so this needs neither root nor a second architecture.
arm64_sysroot() {
    local folder=$cache/arm64 work=$cache/arm64/apt package
    local apt=(timeout 120 apt-get -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State::status=/dev/null -o Dir::State::Lists="$work" -o Dir::Cache="$work")
    if [ "$(cat "$folder/.packages" 2>/dev/null)" != "$*" ]; then
        rm -rf "$folder" && mkdir -p "$work/partial" || return
        quietly "${apt[@]}" update || true
        (cd "$work" && quietly "${apt[@]}" download "$@") || return
        for package in "$work"/*.deb; do
            dpkg -x "$package" "$folder" || return
        done
        rm -rf "$work"
        echo "$*" >"$folder/.packages"
    fi
    echo "$folder"
}

# Prints the prefix of stock UCX 1.22, or nothing.
stock_ucx_prefix() {
    if [ -n "${STOCK_UCX_PREFIX+set}" ]; then
        echo "$STOCK_UCX_PREFIX"
    else
        conda_prefix ucx-1.22 ucx=1.22
    fi
}

# export_sources FOLDER: copies the checkout without the results of any build in it.
export_sources() {
    mkdir -p "$1" &&
        tar -C "$top" --exclude=./build --exclude=./.git -cf - . | tar -C "$1" -xf - &&
        if [ -e "$1/config.status" ]; then quietly make -C "$1" distclean; fi
}

# configure_in FOLDER ARGUMENT...: configures for the prefix FOLDER/prefix, unless that was done
# with the same arguments and the same packages.
configure_in() {
    local folder=$1 sources=$top wanted
    shift
    # Autoconf refuses to build elsewhere from sources that are configured in place.
    if [ -e "$top/config.status" ]; then
        sources=$top/build/sources
        export_sources "$sources" || return
    fi
    [ -x "$sources/configure" ] || quietly "$sources/autogen.sh" || return

    wanted=$(echo "$sources" "$@" && ls -d /usr/include/{gtest,infiniband,numa.h} 2>&1) || true
    [ "$(cat "$folder/.configured" 2>/dev/null)" != "$wanted" ] || return 0
    rm -rf "$folder" && mkdir -p "$folder" &&
        (cd "$folder" && quietly "$sources/configure" --prefix="$folder/prefix" "$@") &&
        echo "$wanted" >"$folder/.configured"
}

# Configures $test_build, which the tests and the linters share.
configure_for_tests() {
    CONFIG_SHELL=$fast_shell configure_in "$test_build" --enable-werror
}

# make_in FOLDER TARGET...: runs make there. JOBS says how many compilers run at once.
make_in() {
    quietly make -j "${JOBS:-$(nproc)}" -C "$@"
}

# Builds Laneway as a user would, and prints where it is installed.
build_release() {
    local folder=$top/build/release
    need_packages "${build_packages[@]}"
    echo "Building in $folder" >&2
    { configure_in "$folder" && make_in "$folder" install; } || die "the build failed"
    echo "$folder/prefix"
}

# listens PID PORT: whether anything listens on the TCP port in that process's network namespace.
listens() {
    grep -qs ":$(printf %04X "$2") [0-9A-F:]* 0A " /proc/"$1"/net/tcp{,6}
}

# await_listener PID PORT: waits until the port is open, and fails if the process ends first.
await_listener() {
    until listens "$1" "$2"; do
        kill -0 "$1" 2>/dev/null || return
        sleep 0.02
    done
}

# shellcheck shell=bash
# What the shell suites share. A suite is a bash script named `run`, in a folder of its own:
#
#     . "$(dirname "$0")/../lib.sh"
#     suite_begin "$@"
#     check "ucx_info shows its version" 10 shows_version    # a program or a function
#     skip "layouts match 1.22" "stock UCX 1.22 is not installed"
#     suite_end
#
# It is run as `run PREFIX [PATTERN]`. PREFIX is where Laneway is installed; PATTERN, an
# extended regular expression, selects checks by name. LANEWAY_BUILD is the build folder, and
# STOCK_UCX_PREFIX is stock UCX 1.22 if there is one. Each check prints one line that starts with
# PASS:, FAIL: or SKIP:, which contrib/test counts.

# The checkout.
top=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# A check that exits with this status is skipped, and the last line of its output says why.
readonly SKIP_STATUS=77

# suite_begin PREFIX [PATTERN]: sets $prefix, and $scratch to a folder that goes with the suite.
suite_begin() {
    set -u
    if [ $# -lt 1 ] || [ ! -d "$1/lib" ]; then
        echo "usage: $0 PREFIX [PATTERN], with the libraries in PREFIX/lib" >&2
        exit 2
    fi
    prefix=$(cd "$1" && pwd -P)
    suite_pattern=${2:-}
    suite_failures=0
    suite_job=
    scratch=$(mktemp -d)
    export top prefix scratch
    trap 'end_job; rm -rf "$scratch"' EXIT
    trap 'exit 130' INT TERM HUP
}

suite_end() {
    exit $((suite_failures > 0))
}

# selected NAME: whether the pattern asks for this check.
selected() {
    [[ $1 =~ $suite_pattern ]]
}

# check NAME SECONDS COMMAND...: passes if the command or function succeeds in time. It runs in a
# subshell under `set -e -o pipefail`, and whatever it leaves running is killed. Its output is
# shown only if it fails.
check() {
    local name=$1 seconds=$2 log=$scratch/check.log status
    shift 2
    selected "$name" || return 0

    # Job control gives the check a process group, which holds its timer too.
    set -m
    (
        set +m
        (sleep "$seconds" && echo "no result after $seconds s" && kill -TERM 0) &
        disown
        set -e -o pipefail
        "$@"
    ) </dev/null >"$log" 2>&1 &
    suite_job=$!
    set +m
    wait "$suite_job" 2>/dev/null
    status=$?
    end_job

    case $status in
    0) echo "PASS: $name" ;;
    "$SKIP_STATUS") skip "$name" "$(tail -n 1 "$log")" ;;
    *)
        echo "FAIL: $name"
        tail -n 100 "$log" | sed 's/^/    /'
        echo "    exit status $status"
        suite_failures=$((suite_failures + 1))
        ;;
    esac
}

end_job() {
    [ -z "$suite_job" ] || kill -KILL -- "-$suite_job" 2>/dev/null
    suite_job=
}

# skip NAME WHY
skip() {
    if selected "$1"; then
        echo "SKIP: $1 ($2)"
    fi
}

# The rest is for use inside a check.

# fail WHY
fail() {
    echo "$*" >&2
    exit 1
}

# cannot_run WHY
cannot_run() {
    echo "$*" >&2
    exit "$SKIP_STATUS"
}

# needs PROGRAM...
needs() {
    local program
    for program; do
        command -v "$program" >/dev/null || cannot_run "$program is not installed"
    done
}

# fails COMMAND...: `set -e` ignores a command negated with `!`, but not this.
fails() {
    if "$@"; then
        fail "succeeded, but should have failed: $*"
    fi
}

# contains FILE PATTERN: a line of the file matches the extended regular expression.
contains() {
    grep -Eq -- "$2" "$1" || fail "$(cat "$1")"$'\n'"no line above matches: $2"
}

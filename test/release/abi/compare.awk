# exempt=REGEX awk -v layer=LAYER [-v old=1] -f compare.awk OURS THEIRS
#
# Prints each fact about the layer, as written by describe.py, that is theirs but not ours, and
# fails if there is one. `old` says that theirs is an earlier release, whose structs have since
# grown at the end. Names that match `exempt` are passed over.
BEGIN { FS = "\t" }

FILENAME == ARGV[1] {
    ours[$1, $2] = $3
    next
}

# Of ucs we offer a part, so a name may be absent. A macro or struct that we do offer must be whole,
# unless the struct has a member `reserved` in the place of what it leaves out.
function required(kind, name) {
    sub(/\..*/, "", name)
    return layer != "ucs" || (kind == "value" && ("macro", name) in ours) ||
           (kind == "member" && ("size", name) in ours && !(("member", name ".reserved") in ours))
}

function differ(our_value) {
    printf "%s %s\n    theirs: %s\n    ours:   %s\n", $1, $2, $3, our_value
    differences++
}

tolower(substr($2, 1, 3)) != layer || $2 ~ "^(" ENVIRON["exempt"] ")$" { next }

!(($1, $2) in ours) {
    if (required($1, $2)) {
        differ("missing")
    }
    next
}

{
    compared++
    if (ours[$1, $2] "" != $3 "" && !(old && $1 == "size" && ours[$1, $2] + 0 > $3 + 0)) {
        differ(ours[$1, $2])
    }
}

END {
    printf "%d facts compared, %d differences\n", compared, differences
    exit (differences || !compared)
}

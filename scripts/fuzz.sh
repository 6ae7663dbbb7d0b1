#!/usr/bin/env bash
# Coverage-guided fuzzing; see fuzz/README.md.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
out=$(cd "$root" && realpath -m "${CARGO_TARGET_DIR:-target}")
binary=$out/release/fuzz
limits=(-timeout=10 -rss_limit_mb=1024)

usage() {
    echo "usage: $0 build [CARGO FLAGS] | list | run SECONDS [TARGET...] | replay TARGET FILE..." >&2
    exit 2
}

# Prints one line of figures, and the end of the log if the target failed.
fuzz() {
    local seconds=$1 target=$2 folder=$out/fuzz/$2 status=0
    mkdir -p "$folder/corpus"
    RUST_BACKTRACE=0 FUZZ_TARGET=$target FUZZ_CORPUS=$folder/corpus "$binary" "$folder/corpus" "${limits[@]}" \
        -artifact_prefix="$folder/" -max_total_time="$seconds" -max_len=8192 -mutate_depth=2 >"$folder/log" 2>&1 || status=$?
    awk -v target="$target" '
        $3 == "cov:" { runs = substr($1, 2); edges = $4; if ($2 == "INITED") first = $4 }
        END { printf "%-18s %9d runs %6d edges (%d at the start)\n", target, runs, edges, first }' "$folder/log"
    if ((status)); then
        grep -av '^#\|NEW_FUNC' "$folder/log" | tail -n 20 | cut -c 1-300 >&2
    fi
    return "$status"
}

command=${1:-}
shift || usage
if [[ $command =~ ^(list|run|replay)$ && ! -x $binary ]]; then
    echo "error: run \`$0 build\` first" >&2
    exit 2
fi

case $command in
build)
    cd "$root"
    # With --workspace, the dependencies keep the features that `make build` gave them.
    RUSTC_WORKSPACE_WRAPPER=$root/fuzz/instrument.sh \
        scripts/cargo.sh build --release --locked --workspace --bin fuzz --features troupe-fuzz/link "$@"
    ;;
list) env -u FUZZ_TARGET "$binary" ;;
run)
    [[ ${1:-} =~ ^[1-9][0-9]*$ ]] || usage
    failed=0 targets=("${@:2}")
    ((${#targets[@]})) || mapfile -t targets < <("$0" list)
    for target in "${targets[@]}"; do
        fuzz "$1" "$target" || failed=1
    done
    exit "$failed"
    ;;
replay)
    (($# >= 2)) || usage
    FUZZ_TARGET=$1 "$binary" "${limits[@]}" "${@:2}"
    ;;
*) usage ;;
esac

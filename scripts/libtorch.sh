#!/usr/bin/env bash
# Prints the folder of a libtorch that Troupe can build against, fetching the CPU build if need be.
# It is kept outside the checkout, because binaries that `cargo install` makes keep loading it from there.
set -euo pipefail

version=2.13.0
root=$(cd "$(dirname "$0")/.." && pwd)

fail() {
    echo "error: $*" >&2
    exit 2
}

installed_version() {
    cat "$1/include/torch/headeronly/version.h" "$1/include/torch/csrc/api/include/torch/version.h" 2>/dev/null |
        awk '$1 == "#define" && $2 ~ /^TORCH_VERSION_(MAJOR|MINOR|PATCH)$/ && n++ < 3 { printf "%s%s", dot, $3; dot = "." }' || true
}

fetch() {
    local wheels=("torch==$version" "nvidia-cuda-runtime==13.0.*" "nvidia-cuda-cupti==13.0.*")
    [ "$(uname -sm)" = "Linux x86_64" ] ||
        fail "libtorch is fetched for Linux on x86-64 only. Install libtorch $version and set LIBTORCH to its folder."
    python3 -m pip --version >/dev/null 2>&1 || fail "fetching libtorch needs python3 with pip."
    mkdir -p "$(dirname "$1")"
    scratch=$(mktemp -d "$1.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    echo "Fetching libtorch $version (540 MB) into $1" >&2
    # Only the C++ libraries are used, so any Python may fetch this one wheel.
    python3 -m pip download --no-deps --only-binary :all: --python-version 3.12 --dest "$scratch" "${wheels[@]}" >&2
    python3 "$root/scripts/unpack_libtorch.py" "$scratch/libtorch" "$scratch"/*.whl
    # Another checkout may have finished the same fetch meanwhile.
    mv -T "$scratch/libtorch" "$1" 2>/dev/null || [ -d "$1/lib" ]
}

if [ -n "${LIBTORCH:-}" ]; then
    found=$(installed_version "$LIBTORCH")
    [ -n "$found" ] || fail "LIBTORCH=$LIBTORCH holds no libtorch headers. Unset it to have libtorch $version fetched."
    [ "$found" = "$version" ] ||
        fail "LIBTORCH=$LIBTORCH is libtorch $found, and Troupe needs $version. Unset it to have that version fetched."
    (cd "$LIBTORCH" && pwd)
else
    folder=${XDG_CACHE_HOME:-$HOME/.cache}/troupe/libtorch-$version-cpu
    [ -d "$folder" ] || fetch "$folder"
    ln -sfn "$folder" "$root/.libtorch"
    echo "$folder"
fi

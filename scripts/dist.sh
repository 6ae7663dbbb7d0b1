#!/usr/bin/env bash
# Gathers the three binaries and what they need, so that they run from any folder: dist.sh OUT [BINARIES]
# OUT is an archive if it ends in .tar, .tar.gz or .tar.zst, and otherwise a new folder.
# BINARIES is a folder of binaries that are already built; without it, they are built now.
set -euo pipefail

fail() {
    echo "error: $*" >&2
    exit 2
}

build() {
    local libtorch features=()
    libtorch=$(scripts/libtorch.sh)
    [ ! -e "$libtorch/lib/libtorch_cuda.so" ] || features=(--features troupe-actor/torch)
    scripts/cargo.sh build --release --locked --workspace --bin learner --bin actor --bin env-server "${features[@]}"
    binaries=${CARGO_TARGET_DIR:-target}/release
}

# Copies the libraries under a folder, keeping their places.
copy_libraries() {
    mkdir -p "$2"
    (cd "$1" && find . \( -name '*.so' -o -name '*.so.[0-9]*' \) ! -name '*python*' ! -name '*test*' ! -type d \
        -exec cp --no-dereference --parents --reflink=auto --target-directory "$2" {} +)
}

# The libraries find each other by their places in a Python installation, and some are opened only when first used.
copy_libtorch() {
    copy_libraries "$1/lib" "$tree/lib/torch/lib"
    if [[ -e $1/lib/libtorch_cuda.so && -d $1/../nvidia ]]; then
        copy_libraries "$1/../nvidia" "$tree/lib/nvidia"
    fi
}

# Fails unless each library that a binary loads is in the tree, or is one that any Linux has.
check_libraries() {
    local strays
    strays=$(env -u LD_LIBRARY_PATH ldd "$1" | grep -F ' => ' | grep -vF " => $tree/" |
        grep -vE '^\s*lib(c|m|dl|rt|pthread|util|gcc_s|stdc\+\+|z)\.so' || true)
    [ -z "$strays" ] || fail "$(basename "$1") needs libraries that are not part of libtorch:"$'\n'"$strays"
}

[[ $# == [12] ]] || fail "usage: $0 OUT [BINARIES]"
command -v patchelf >/dev/null || fail "this needs patchelf, which your distribution has as a package."
out=$(realpath -m "$1") binaries=${2:+$(realpath "$2")}
name=$(basename "$out" | sed -E 's/\.tar(\.gz|\.zst)?$//')
[[ $out != */"$name" || ! -e $out ]] || fail "$out exists; name a new folder."
cd "$(dirname "$0")/.."
[ -n "$binaries" ] || build

mkdir -p "$(dirname "$out")"
scratch=$(mktemp -d "$out.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
tree=$scratch/$name
mkdir -p "$tree/bin"
cp "$binaries"/{learner,actor,env-server} "$tree/bin"
tar --create --exclude __pycache__ --exclude runs --exclude '.*' README.md LICENSE docs examples |
    tar --extract --no-same-owner --directory "$tree"

# The very libtorch that the learner was linked to.
libraries=$(patchelf --print-rpath "$tree/bin/learner" | cut -d: -f1)
[ -e "$libraries/libtorch_cpu.so" ] || fail "$binaries/learner looks for libtorch in \`$libraries\`, which holds none."
copy_libtorch "$(dirname "$libraries")"
python3 scripts/licenses.py "$tree/licenses" "$(dirname "$libraries")"

# Troupe's kernels open cuBLAS and NVRTC by name.
# shellcheck disable=SC2016
nvidia=$(cd "$tree" && find lib \( -name 'libcublas.so*' -o -name 'libnvrtc*.so*' \) -printf ':$ORIGIN/../%h\n' | sort -u | tr -d '\n')

for binary in "$tree"/bin/*; do
    # The path on this machine goes: elsewhere, anyone might own that folder.
    if [[ -n $nvidia && $binary != */env-server ]]; then
        # Unlike a RUNPATH, an RPATH also serves NVRTC when it opens its builtins.
        patchelf --remove-rpath "$binary"
        patchelf --force-rpath --set-rpath "\$ORIGIN/../lib/torch/lib$nvidia" "$binary"
    elif [ -n "$(patchelf --print-rpath "$binary")" ]; then
        patchelf --set-rpath "\$ORIGIN/../lib/torch/lib" "$binary"
    fi
    check_libraries "$binary"
done
chmod -R a+rX,go-w "$tree"

if [[ $out == */"$name" ]]; then
    mv -T "$tree" "$out"
else
    packed=$scratch/$(basename "$out")
    tar --create --auto-compress --file "$packed" --sort name --owner 0 --group 0 --directory "$scratch" "$name"
    mv "$packed" "$out"
fi
echo "$out"

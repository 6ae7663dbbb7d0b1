#!/usr/bin/env bash
# Builds the kit's archive, with no GPU and none of NVIDIA's libraries: pack.sh FOLDER TROUPE_VERSION
set -euo pipefail
out=$(realpath -m "$1")
cd -P "$(dirname "$0")/.."
source scripts/libtorch-version.sh

most_mib=55

fail() {
    echo "error: $*" >&2
    exit 2
}

# The CPU libtorch with an empty libtorch_cuda.so, so that the programs ask for the real one where they run.
stand_in_libtorch() {
    mkdir -p "$2/lib"
    ln -sfn "$1/include" "$2/include"
    ln -sf "$1"/lib/* "$2/lib"
    [ -e "$2/lib/libtorch_cuda.so" ] || cc -shared -Wl,-soname,libtorch_cuda.so -x c /dev/null -o "$2/lib/libtorch_cuda.so"
}

# TRL and what it needs beyond what transformers and PEFT bring, less pandas, pyarrow and xxhash, which are compiled.
fetch_wheels() {
    for python in 3.11 3.12 3.13; do
        python3 -m pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: \
            --python-version $python --dest "$1/$python" --constraint requirements/peers.txt trl datasets dill multiprocess
    done
}

for tool in patchelf strip xz; do
    command -v $tool >/dev/null || fail "this needs $tool, which your distribution has as a package."
done
cpu=$(LIBTORCH='' LIBTORCH_KIND=cpu LIBTORCH_VERSION=${LIBTORCH_VERSION:-2.11} scripts/libtorch.sh --no-link)
torch=$(installed_version "$cpu")
# Apart from the usual build, since these programs cannot run against the stand-in, and must be fully optimized.
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")/kit-${torch%.*}
export CARGO_TARGET_DIR=$target LIBTORCH=$target/libtorch
unset CARGO_PROFILE_RELEASE_OPT_LEVEL
stand_in_libtorch "$cpu" "$LIBTORCH"
kit/gather.sh "$target/programs"

mkdir -p "$out"
scratch=$(mktemp -d "$out/kit.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
name=troupe-gpu-kit-$2-torch${torch%.*}
tree=$scratch/$name
mkdir "$tree"
tar --create --exclude __pycache__ --exclude runs --exclude '.*' \
    kit/run kit/*.py kit/*.toml benches/*.py benches/gpu-math.toml docs/reference/gpu-kit.md examples tests/fixtures |
    tar --extract --no-same-owner --directory "$tree"
cp --recursive --dereference "$target/programs" "$tree/bin"
while read -r program; do
    strip "$program"
    # The path on this machine goes: elsewhere, anyone might own that folder.
    patchelf --remove-rpath "$program"
done < <(find "$tree/bin" -type f)
echo "$torch" >"$tree/bin/pytorch-version"
fetch_wheels "$tree/wheels"
python3 scripts/licenses.py "$tree/licenses"
chmod -R a+rX,go-w "$tree"

# The programs share much of their code, which a window this wide finds again.
tar --create --sort name --owner 0 --group 0 --directory "$scratch" "$name" |
    xz --threads 1 --lzma2=preset=3,dict=128MiB >"$scratch/$name.tar.xz"
bytes=$(stat --format %s "$scratch/$name.tar.xz")
((bytes < most_mib << 20)) || fail "the kit has $((bytes >> 20)) MiB, and must have under $most_mib."
mv "$scratch/$name.tar.xz" "$out"
echo "$out/$name.tar.xz, $(numfmt --to iec-i --suffix B "$bytes")"

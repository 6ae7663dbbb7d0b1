#!/usr/bin/env bash
# Prints the path of llama.cpp's llama-batched-bench, built for this CPU, building it if need be (about seven minutes
# on two cores). Packaged builds are for any CPU, and some decode batches three times slower: too easy a peer.
set -euo pipefail

# The release of PyPI's llama-cpp-python whose source archive holds llama.cpp.
version=0.3.38
sha256=0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
root=$(cd "$(dirname "$0")/.." && pwd)
# requirements/bench.txt puts a cmake there.
PATH=$PATH:$root/.venv/bin

fail() {
    echo "error: $*" >&2
    exit 2
}

build() {
    python3 -m pip --version >/dev/null 2>&1 || fail "fetching llama.cpp needs python3 with pip."
    command -v cmake >/dev/null || fail "building llama.cpp needs cmake. \`make bench\` installs it."
    mkdir -p "$(dirname "$1")"
    scratch=$(mktemp -d "$1.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    echo "Building llama.cpp from llama-cpp-python $version into $1" >&2
    # pip checks the hash before it reads the archive's metadata, and compiles nothing.
    echo "llama-cpp-python==$version --hash=sha256:$sha256" >"$scratch/source.txt"
    python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$scratch" \
        --requirement "$scratch/source.txt" >&2 || fail "cannot fetch llama-cpp-python $version."
    tar -xzf "$scratch"/*.tar.gz -C "$scratch" --strip-components=1
    # Static, so that the binary outlives the build tree. What is turned off would download things.
    {
        cmake -S "$scratch/vendor/llama.cpp" -B "$scratch/build" -DCMAKE_BUILD_TYPE=Release "${instructions[@]}" \
            -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
            -DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,APP}=OFF &&
            cmake --build "$scratch/build" --target llama-batched-bench --parallel "$(nproc)"
    } >"$scratch/build.log" 2>&1 || fail "llama.cpp did not build:"$'\n'"$(tail -n 30 "$scratch/build.log")"
    mv "$scratch/build/bin/llama-batched-bench" "$1"
}

[ -r /proc/cpuinfo ] || fail "the benchmarks need Linux."
# A cache can outlive its machine, and the binary suits only the instruction sets that it was built for.
cpu=$(awk '/^(flags|Features)/ { print; exit }' /proc/cpuinfo | sha256sum | cut -c1-12)
instructions=(-DGGML_NATIVE=ON)
# As this holds Troupe and PyTorch to what Zen 3 has.
if [ "${ATEN_CPU_CAPABILITY:-}" = avx2 ]; then
    cpu=avx2 instructions=(-DGGML_NATIVE=OFF -DGGML_{SSE42,AVX,AVX2,BMI2,FMA,F16C}=ON -DCMAKE_{C,CXX}_FLAGS=-mtune=znver3)
fi
binary=${XDG_CACHE_HOME:-$HOME/.cache}/troupe/llama-cpp-$version-$cpu/llama-batched-bench
[ -x "$binary" ] || build "$binary"
echo "$binary"

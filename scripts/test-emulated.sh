#!/usr/bin/env bash
# From an x86 machine, tests the kernels that it cannot run itself: AVX-VNNI's, and NEON's on an emulated Graviton 2.
# It uses Rust's aarch64 target if that is installed, and otherwise has micromamba put a toolchain in the user's cache.
. "$(dirname "$0")/testing.sh"

[ "$(uname -m)" = x86_64 ] || fail "only an x86 machine emulates the other kernels. \`make test\` runs this one's own."
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}/emulated")
export CARGO_TARGET_DIR PROPTEST_CASES=${PROPTEST_CASES:-24}
# TEST_KERNELS makes the tests fail if those kernels are not found, rather than pass on the others.
kernels=(--locked --ignore-rust-version --package troupe-kernels --lib)

if ! grep -qw avx_vnni /proc/cpuinfo; then
    mkdir -p "$CARGO_TARGET_DIR"
    cc -O2 -Wall -Wextra -Werror -shared -fPIC -o "$CARGO_TARGET_DIR/avx_vnni.so" tests/emulated/avx_vnni.c
    # With the feature on throughout, it is detected without asking the processor.
    tests=$(cargo rustc "${kernels[@]}" --profile test --message-format json-render-diagnostics -- -C target-feature=+avxvnni |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
    TEST_KERNELS=avx-vnni LD_PRELOAD=$CARGO_TARGET_DIR/avx_vnni.so "$tests" --quiet
fi

target=aarch64-unknown-linux-gnu
apt_install qemu-aarch64:qemu-user aarch64-linux-gnu-gcc:{gcc-aarch64-linux-gnu,libc6-dev-arm64-cross}
if [ ! -d "$(rustc --print target-libdir --target $target)" ]; then
    version=1.94.0
    # Without its dependencies, which are a second C compiler.
    conda_install rust-$version-aarch64 --no-deps {rust,rust-std-x86_64-unknown-linux-gnu,rust-std-$target}=$version
fi
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
TEST_KERNELS=neon-dotprod cargo test "${kernels[@]}" --target $target -- --quiet

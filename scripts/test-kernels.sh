#!/usr/bin/env bash
# Compiles the GPU's kernels with NVRTC, and runs them on the emulator: test-kernels.sh PYTHON
. "$(dirname "$0")/testing.sh"

libraries=$("$1" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia/cu13/lib

scripts/cargo.sh test --release --locked --workspace --test compile --test maths --test binaries --no-run
# The emulator runs one kernel at a time in a process, so these are two lanes.
rust_tests --test maths -- gpu:: &
status=0
(LD_LIBRARY_PATH=$libraries rust_tests --test compile -- --ignored && rust_tests --test binaries -- gpu::) || status=$?
wait $!
[ $status = 0 ]
echo 'The kernels passed on the emulator. Only `make test-gpu` runs them on a real GPU.'

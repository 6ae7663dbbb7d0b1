#!/usr/bin/env bash
# Compiles the GPU's kernels with NVRTC, and runs them on the emulator: test-kernels.sh PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."

libraries=$("$1" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia/cu13/lib
# The whole workspace is named so that features, and so the builds, are those of `make test`.
tests() { scripts/cargo.sh test --release --locked --workspace "$@"; }

tests --test compile --test maths --test binaries --no-run
# The emulator runs one kernel at a time in a process, so these are two lanes.
tests --test maths -- gpu:: &
status=0
{ LD_LIBRARY_PATH=$libraries tests --test compile -- --ignored && tests --test binaries -- gpu::; } || status=$?
wait $!
exit $status

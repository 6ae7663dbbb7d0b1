#!/usr/bin/env bash
# Builds the programs that the kit runs, and links to them from a folder, under fixed names: gather.sh FOLDER
set -euo pipefail
out=$(realpath -m "$1")
cd "$(dirname "$0")/.."

built=$(scripts/cargo.sh build --release --locked --workspace --message-format json-render-diagnostics \
    --bin learner --bin actor --bin env-server --test maths --test binaries --bench gpu --bench engine)

mkdir -p "$out/deps"
# The tests look for the binaries one folder above their own.
for place in learner actor env-server deps/maths deps/binaries deps/gpu deps/engine; do
    program=$(grep -oP "\"executable\":\"\K[^\"]*/$place(-[0-9a-f]{16})?(?=\")" <<<"$built")
    ln -sfn "$program" "$out/$place"
done

#!/usr/bin/env bash
# Tests checkpoints in S3 against SeaweedFS, which each test starts on loopback. Run `make build` first.
# WEED names its program. Otherwise it is the one on the PATH, or micromamba installs it in the user's cache.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=${XDG_CACHE_HOME:-$HOME/.cache}/troupe/seaweedfs
WEED=${WEED:-$(command -v weed || echo "$prefix/bin/weed")}
if [[ $WEED == "$prefix/bin/weed" && ! -x $WEED ]] && command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge seaweedfs
fi
if [[ ! -x $WEED ]]; then
    echo "error: nothing was tested. Install micromamba, or install SeaweedFS and set WEED to its program." >&2
    exit 1
fi

WEED=$(realpath "$WEED") scripts/cargo.sh test --release --locked --workspace --test binaries -- --ignored resume::bucket

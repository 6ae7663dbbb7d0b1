#!/usr/bin/env bash
# Tests checkpoints in S3 against SeaweedFS, which each test starts on loopback. Run `make build` first.
. "$(dirname "$0")/testing.sh"

command -v weed >/dev/null || conda_install seaweedfs seaweedfs
WEED=$(command -v weed) rust_tests --test binaries -- --ignored resume::bucket

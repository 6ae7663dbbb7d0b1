#!/usr/bin/env bash
# Installs each release of OpenEnv under .venv, and tests the binaries in BIN (target/release) against them.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."

for requirements in requirements/openenv-*.txt; do
    venv=.venv/$(basename "$requirements" .txt)
    if ! cmp -s "$requirements" "$venv/installed.txt"; then
        test -x "$venv/bin/pip" || python3 -m venv "$venv"
        "$venv/bin/pip" install --quiet --no-compile --requirement "$requirements"
        cp "$requirements" "$venv/installed.txt"
    fi
done
exec .venv/openenv-0.10/bin/python -m pytest tests/openenv "$@"

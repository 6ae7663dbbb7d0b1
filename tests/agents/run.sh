#!/usr/bin/env bash
# Installs what cannot share the one virtual environment, and tests the binaries in BIN. Arguments go to pytest.
. "$(dirname "$0")/../../scripts/testing.sh"

apt_install node:nodejs npm
[ -d .venv/node/node_modules/openai ] || npm install --silent --prefix .venv/node openai@7.82.1

# It needs an older `openai`.
if ! cmp -s requirements/verifiers.txt .venv/verifiers/installed.txt; then
    test -x .venv/verifiers/bin/pip || python3 -m venv .venv/verifiers
    .venv/verifiers/bin/pip install --quiet --no-compile --requirement requirements/verifiers.txt
    cp requirements/verifiers.txt .venv/verifiers/installed.txt
fi
exec .venv/bin/python -m pytest tests/agents "$@"

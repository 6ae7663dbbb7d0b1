# shellcheck shell=bash
# For test scripts to source. What a test needs is installed, or the test fails and names it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
cache=${XDG_CACHE_HOME:-$HOME/.cache}/troupe

fail() {
    echo "error: $*" >&2
    exit 1
}

# Installs the Debian packages of these programs, if they are missing: apt_install PROGRAM[:PACKAGE]...
apt_install() {
    local wanted missing=()
    for wanted in "$@"; do
        command -v "${wanted%:*}" >/dev/null || missing+=("${wanted#*:}")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || fail "nothing was tested. Install ${missing[*]}."
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=120 "${missing[@]}" >/dev/null
}

# Installs conda-forge's packages in a folder of the user's cache, once, and puts it on the PATH: conda_install FOLDER PACKAGE...
conda_install() {
    if [ ! -e "$cache/$1/installed" ]; then
        command -v micromamba >/dev/null || fail "nothing was tested. Install micromamba, which is to install ${*:2}."
        micromamba create --yes --quiet --prefix "$cache/$1" --override-channels --channel conda-forge "${@:2}"
        touch "$cache/$1/installed"
    fi
    PATH=$cache/$1/bin:$PATH
}

# `cargo test`, which here fails if its filter matches no test.
# The whole workspace is named so that features, and so the builds, are those of `make test`.
rust_tests() {
    scripts/cargo.sh test --release --locked --workspace "$@" |
        awk '{ print; fflush() } /^test result: .* [1-9][0-9]* passed/ { ran = 1 } END { exit !ran }' ||
        fail "these tests failed, or there are none: $*"
}

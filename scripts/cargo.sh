#!/usr/bin/env bash
# Runs Cargo with the tch that binds the libtorch in use, LIBTORCH or else .libtorch: cargo.sh SUBCOMMAND ARGS...
# For 2.13 that is plain Cargo. For 2.11 it is a workspace of links to this one, whose manifest and lock are
# derived on every call and differ in tch and torch-sys alone, so the two cannot drift apart.
set -euo pipefail
cd -P "$(dirname "$0")/.."
source scripts/libtorch-version.sh

tch=0.24.0
tch_checksum=0d3f84a069d8ba16dbf720b61e8bf131d90ffb8e958a664eae8e4993c5c2fa6f
torch_sys_checksum=f4ba78777379cf09aaa79708c63e477cf0f95e021d04360c6821f1a9f56173f7

relock() {
    echo "/^name = \"$1\"$/,/^checksum/ { s/^version = .*/version = \"$tch\"/; s/^checksum = .*/checksum = \"$2\"/ }"
}

derive_workspace() {
    mkdir -p "$1"
    for entry in *; do
        [[ $entry =~ ^(Cargo\.(toml|lock)|target)$ || -L $1/$entry ]] || ln -s "$PWD/$entry" "$1"
    done
    sed -E "s/^(tch|torch-sys) = \"=[0-9.]+\"/\1 = \"=$tch\"/" Cargo.toml >"$1/Cargo.toml"
    sed -e "$(relock tch $tch_checksum)" -e "$(relock torch-sys $torch_sys_checksum)" Cargo.lock >"$1/Cargo.lock"
}

libtorch=$(realpath -m "${LIBTORCH:-.libtorch}")
version=$(installed_version "$libtorch")
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
manifest=()
if [ "$version" = 2.11.0 ]; then
    derive_workspace "$target/torch-2.11"
    manifest=(--manifest-path "$target/torch-2.11/Cargo.toml")
    export CARGO_TARGET_DIR=$target
    # For crates/libtorch/build.rs.
    export PINNED_LIBTORCH=$version
fi

# Cargo cannot see that the link now leads to another build of this release, with other libraries to link to.
stamp=$target/libtorch-$version
if [[ -L $stamp && $(readlink "$stamp") != "$libtorch" ]]; then
    cargo clean "${manifest[@]}" --quiet --release --package torch-sys
fi
mkdir -p "$target"
ln -sfn "$libtorch" "$stamp"

exec cargo "$1" "${manifest[@]}" "${@:2}"

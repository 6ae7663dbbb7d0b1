#!/usr/bin/env bash
# Packs the binaries in BIN as `make dist` does, unpacks them elsewhere, and trains with them there.
. "$(dirname "$0")/testing.sh"

apt_install patchelf
bin=${BIN:-target/release}
original=$(patchelf --print-rpath "$bin/learner" | cut -d: -f1)
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT

scripts/dist.sh "$scratch/troupe.tar" "$bin" >/dev/null
home="$scratch/some where/troupe"
mkdir "$(dirname "$home")"
tar --extract --file "$scratch/troupe.tar" --directory "$(dirname "$home")"

# Through a link, as from ~/.local/bin. The loader logs each place where it looks, and each library that it starts.
ln -s "$home/bin/learner" "$scratch/learner"
env -i HOME="$scratch" LD_DEBUG=libs LD_DEBUG_OUTPUT="$scratch/loader" \
    "$scratch/learner" --config tests/images/run.toml --out "$scratch/run" >"$scratch/log" 2>&1 ||
    fail "the unpacked learner failed: $(cat "$scratch/log")"
[ -s "$scratch/run/adapter/adapter_model.safetensors" ] || fail "the run left no adapter."
grep -qF "calling init: $home/bin/../lib/torch/lib/libtorch_cpu.so" "$scratch"/loader.* ||
    fail "the archive's libtorch was not loaded."
! grep -F "$original" "$scratch"/loader.* || fail "the loader looked in the folder that libtorch was copied from."

"$home/bin/actor" --version
"$home/bin/learner" --config "$home/examples/helpdesk/run.toml" --dry-run >/dev/null
"$home/bin/env-server" --version
for text in "tokio " "Copyright (c) Tokio Contributors" "Zstandard software"; do
    grep -qF "$text" "$home/licenses/crates.txt" || fail "the crates' licences lack \`$text\`."
done
! grep -q '^proptest ' "$home/licenses/crates.txt" || fail "the licences list a crate that only tests use."
echo "The archive trains where it is unpacked."

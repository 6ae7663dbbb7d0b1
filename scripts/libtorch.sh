#!/usr/bin/env bash
# Prints the folder of a libtorch that Troupe can build against, fetching one if need be, and links .libtorch to it
# unless given --no-link. With an NVIDIA GPU that is python3's own PyTorch if it will do, or else the CUDA build that
# the driver and the GPU can run. LIBTORCH_KIND (cpu, cuda or cuda12) and LIBTORCH_VERSION (2.13 or 2.11) overrule it.
# What is fetched is kept outside the checkout, because binaries that `cargo install` makes keep loading it from there.
set -euo pipefail

root=$(cd -P "$(dirname "$0")/.." && pwd)
source "$root/scripts/libtorch-version.sh"
pinned='^2\.1[13]\.0$'

fail() {
    echo "error: $*" >&2
    exit 2
}

# Sets the driver's version and the compute capability of the best GPU, or fails if there is none.
find_gpu() {
    local gpus
    gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null) || gpus=
    if [ -z "$gpus" ]; then
        [ ! -e /dev/nvidiactl ] || echo "warning: there is an NVIDIA driver, but nvidia-smi shows no GPU. Using the CPU libtorch." >&2
        return 1
    fi
    IFS=', ' read -r driver capability < <(sort -t, -k2 -nr <<<"$gpus")
}

# Whether PyTorch's build for this release of CUDA runs with that driver and GPU.
runs() {
    local major=${driver%%.*} sm=${capability/./}
    case $1 in
    13.*) ((major >= 580 && sm >= 75)) ;;
    12.[89]) ((major >= 525 && sm >= 75)) ;;
    12.6) ((major >= 525 && sm >= 50 && sm <= 90)) ;;
    *) false ;;
    esac
}

# Prints the folder of python3's PyTorch, if it is a pinned release that runs here. Importing it would take seconds.
installed_pytorch() {
    local folder found
    folder=$(python3 -c 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)' 2>/dev/null) || return
    found=$(installed_version "$folder")
    [[ $found =~ $pinned && (-z ${LIBTORCH_VERSION:-} || $found == "$version") && -e $folder/lib/libtorch_cuda.so ]] &&
        runs "$(cuda_version "$folder")" && echo "$folder"
}

kind_for_gpu() {
    if runs 13.0; then
        echo cuda
    elif runs 12.6; then
        echo cuda12
    else
        fail "no build of libtorch $version runs with NVIDIA driver $driver on compute capability $capability." \
            "That for CUDA 13 needs driver 580 and capability 7.5 or more, and that for CUDA 12.6 needs driver 525" \
            "and capability 5.0 to 9.0. To train on the CPU instead, set LIBTORCH_KIND=cpu."
    fi
}

fetch() {
    # Only the C++ libraries are used, so any Python may fetch these wheels.
    local wheels=(--only-binary :all: --python-version 3.12)
    [ "$(uname -sm)" = "Linux x86_64" ] ||
        fail "libtorch is fetched for Linux on x86-64 only. Install libtorch $version and set LIBTORCH to its folder."
    python3 -m pip --version >/dev/null 2>&1 || fail "fetching libtorch needs python3 with pip."
    mkdir -p "$(dirname "$1")"
    scratch=$(mktemp -d "$1.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    if [ "$kind" = cuda12 ]; then
        wheels+=(--index-url https://download.pytorch.org/whl/cu126 "torch==$version+cu126")
    else
        wheels+=("torch==$version")
    fi
    if [ "$kind" = cpu ]; then
        echo "Fetching libtorch $version (540 MB) into $1" >&2
        wheels+=("nvidia-cuda-runtime==13.0.*" "nvidia-cuda-cupti==13.0.*")
        python3 -m pip download --no-deps --dest "$scratch" "${wheels[@]}" >&2
        python3 "$root/scripts/unpack_libtorch.py" "$scratch/libtorch" "$scratch"/*.whl
    else
        echo "Fetching libtorch $version with CUDA (about 3 GB) into $1" >&2
        # Its libraries find NVIDIA's by their places in a Python installation.
        python3 -m pip install --no-compile --target "$scratch/libtorch" "${wheels[@]}" >&2
    fi
    # Another checkout may have finished the same fetch meanwhile.
    mv -T "$scratch/libtorch" "$1" 2>/dev/null || [ -d "$1" ]
}

version=${LIBTORCH_VERSION:-2.13}
version=${version%.0}.0
[[ $version =~ $pinned ]] || fail "LIBTORCH_VERSION is $LIBTORCH_VERSION, and should be 2.13 or 2.11."

if [ -n "${LIBTORCH:-}" ]; then
    found=$(installed_version "$LIBTORCH")
    remedy="Unset it to have libtorch $version fetched."
    [ -n "$found" ] || fail "LIBTORCH=$LIBTORCH holds no libtorch headers. $remedy"
    [[ $found =~ $pinned ]] || fail "LIBTORCH=$LIBTORCH is libtorch $found, and Troupe needs 2.13.0 or 2.11.0. $remedy"
    [[ -z ${LIBTORCH_VERSION:-} || $found == "$version" ]] ||
        fail "LIBTORCH=$LIBTORCH is libtorch $found, and LIBTORCH_VERSION asks for $version. $remedy"
    (cd "$LIBTORCH" && pwd)
    exit
fi

kind=${LIBTORCH_KIND:-} folder=
if [ -z "$kind" ] && find_gpu; then
    folder=$(installed_pytorch) || kind=$(kind_for_gpu)
fi
if [ -z "$folder" ]; then
    kind=${kind:-cpu}
    [[ $kind =~ ^(cpu|cuda|cuda12)$ ]] || fail "LIBTORCH_KIND is $kind, and should be cpu, cuda or cuda12."
    [ "$kind" != cuda12 ] || echo "warning: using libtorch's CUDA 12.6 build, with which Troupe is untested." >&2
    folder=${XDG_CACHE_HOME:-$HOME/.cache}/troupe/libtorch-$version-$kind
    [ -d "$folder" ] || fetch "$folder"
    [ "$kind" = cpu ] || folder=$folder/torch
fi
[ "${1:-}" = --no-link ] || ln -sfn "$folder" "$root/.libtorch"
echo "$folder"

#!/usr/bin/env bash
# Builds the images from deploy/Dockerfile and the binaries in BIN, and tests them: test-images.sh [DIR]
# DIR gets learner.tar, actor.tar, env-server.tar and python.tar, Docker archives of localhost/troupe-NAME:test.
# It needs root on Debian, but no Docker and no registry: the base is made from Debian's packages.
archives=${1:+$(realpath -m "$1")}
. "$(dirname "$0")/testing.sh"

[ "$(id -u)" = 0 ] || fail "nothing was tested. This needs root."
apt_install buildah bwrap:bubblewrap ip:iproute2 mmdebstrap patchelf
# Only its `config` is used, which needs no engine.
compose=(docker compose)
if ! docker compose version >/dev/null 2>&1; then
    conda_install compose docker-compose
    compose=(docker-compose)
fi

images=(learner actor env-server python)
base=localhost/debian:bookworm
cache=$cache/images
mkdir -p "$cache"
exec 3>"$cache/lock" && flock 3
scratch=$(mktemp -d)
trap 'buildah rm --all >/dev/null; rm -rf "$scratch"' EXIT

# A store of its own, which keeps the base and the layers for the next time.
export CONTAINERS_STORAGE_CONF=$cache/storage.conf
printf '[storage]\ndriver = "overlay"\ngraphroot = "%s"\nrunroot = "%s"\n' "$cache/store" "$cache/run" >"$CONTAINERS_STORAGE_CONF"

# Shows a command's output only if it fails.
step() {
    local log status=0 start=$SECONDS
    log=$(mktemp -p "$scratch")
    "${@:2}" >"$log" 2>&1 || status=$?
    if [ $status = 0 ]; then echo "$1: $((SECONDS - start)) s"; else cat "$log" >&2; fi
    return $status
}

# Like debian:bookworm-slim: apt and what is essential, with no certificates, no Python and no manuals.
make_base() {
    mmdebstrap --variant=apt --dpkgopt='path-exclude=/usr/share/'{doc,info,locale,man}'/*' bookworm "$scratch/base" &&
        container=$(buildah from scratch) &&
        buildah add "$container" "$scratch/base" / &&
        buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container" &&
        buildah commit --rm "$container" $base
}

build() {
    # pip trusts what this machine trusts, so that a proxy works. Neither file enters an image.
    printf '[global]\ncert = /run/machine.pem\n%s\n' "${PIP_INDEX_URL:+index-url = $PIP_INDEX_URL}" >"$scratch/pip.conf"
    # buildah would raise the limits, which is not always allowed.
    ENGINE=buildah scripts/images.sh build localhost test "$@" -- \
        --build-arg BASE=$base --build-context "dist=$scratch/dist" --pull-never --isolation chroot \
        --ulimit nofile=4096:4096 --ulimit nproc=4096:4096 \
        --volume "$scratch/pip.conf:/etc/pip.conf:ro" --volume /etc/ssl/certs/ca-certificates.crt:/run/machine.pem:ro
}

save() {
    mkdir -p "$archives"
    for image in "${images[@]}"; do
        rm -f "$archives/$image.tar"
        buildah push "localhost/troupe-$image:test" "docker-archive:$archives/$image.tar:localhost/troupe-$image:test" || return
    done
}

buildah inspect --type image $base >/dev/null 2>&1 || step "Made the base" make_base
step "Gathered the binaries" scripts/dist.sh "$scratch/dist" "${BIN:-target/release}"
for image in "${images[@]}"; do
    step "Built $image" build "$image"
done
buildah rmi --prune >/dev/null

PYTHONPATH=tests .venv/bin/python tests/images/check.py $base "$scratch/dist" "${compose[@]}"
[ -z "$archives" ] || step "Saved the images in $archives" save

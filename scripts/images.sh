#!/usr/bin/env bash
# Builds or pushes container images: images.sh build|push REGISTRY TAG IMAGE... [-- BUILD FLAGS]
# ENGINE is docker, podman or buildah; by default the first of them that works.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
    echo "error: $*" >&2
    exit 2
}

find_engine() {
    for engine in docker podman buildah; do
        # Docker's client is often installed where no engine runs.
        if "$engine" info >/dev/null 2>&1; then
            echo "$engine"
            return
        fi
    done
    fail "images need docker, podman or buildah, and \`info\` works with none of them."
}

# Sets the Dockerfile's target, the kind of libtorch, and the name of an image.
describe() {
    case $1 in
    learner | actor | env-server | python) target=$1 kind=cpu name=$registry/troupe-$1:$tag ;;
    learner-cuda | learner-cuda12) target=learner kind=${1#*-} name=$registry/troupe-learner:$tag-${1#*-} ;;
    actor-cuda | actor-cuda12) target=gpu-actor kind=${1#*-} name=$registry/troupe-actor:$tag-${1#*-} ;;
    *) fail "there is no image \`$1\`; choose from learner, actor, env-server, python, learner-cuda," \
        "actor-cuda, learner-cuda12 and actor-cuda12." ;;
    esac
}

[[ $# -ge 4 && $1 =~ ^(build|push)$ && $4 != -- ]] || fail "usage: $0 build|push REGISTRY TAG IMAGE... [-- BUILD FLAGS]"
verb=$1 registry=${2%/} tag=$3 images=()
shift 3
while [[ $# -gt 0 && $1 != -- ]]; do
    describe "$1"
    images+=("$1")
    shift
done
engine=${ENGINE:-$(find_engine)}

# Without this, buildah would compile again for each image.
export BUILDAH_LAYERS=${BUILDAH_LAYERS:-true}
for image in "${images[@]}"; do
    describe "$image"
    if [ "$verb" = push ]; then
        "$engine" push "$name"
    else
        "$engine" build --file deploy/Dockerfile --platform linux/amd64 --target "$target" --tag "$name" \
            --build-arg "LIBTORCH_KIND=$kind" --label "org.opencontainers.image.version=$tag" "${@:2}" .
    fi
    echo "$name"
done

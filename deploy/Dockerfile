# Troupe's images, one for each target: learner, actor, gpu-actor, env-server and python.
#
#     docker build --file deploy/Dockerfile --target actor .
#     docker build --file deploy/Dockerfile --target learner --build-arg LIBTORCH_KIND=cuda .
#
# LIBTORCH_KIND=cuda12 takes libtorch's CUDA 12.6 build, for drivers before 580 and for V100s. It is untested.
# With `--build-context dist=FOLDER`, nothing is compiled: the files come from a folder that scripts/dist.sh made.

# BASE needs libstdc++, and a glibc no older than BUILDER's.
ARG BASE=docker.io/library/debian:bookworm-slim
ARG BUILDER=docker.io/library/rust:1.95-bookworm

FROM ${BUILDER} AS compile
RUN apt-get update && apt-get install --yes --no-install-recommends patchelf python3-pip
ARG LIBTORCH_KIND=cpu
WORKDIR /src
COPY . .
# Cargo goes by dates, and what is in the cache may have been built later from another checkout.
RUN --mount=type=cache,id=troupe-crates,target=/usr/local/cargo/registry \
    --mount=type=cache,id=troupe-build,target=/cache,sharing=locked \
    find . -type f -exec touch {} + && \
    XDG_CACHE_HOME=/cache CARGO_TARGET_DIR=/cache/target-$LIBTORCH_KIND scripts/dist.sh /dist

FROM scratch AS dist
COPY --from=compile /dist/ /

FROM ${BASE} AS runtime
# A volume that Docker mounts on one of these two folders takes its owner.
RUN set -e; \
    if [ ! -s /etc/ssl/certs/ca-certificates.crt ]; then \
        apt-get update; \
        apt-get install --yes --no-install-recommends ca-certificates; \
        apt-get clean; \
        rm -rf /var/lib/apt/lists/*; \
    fi; \
    echo troupe:x:65532:65532::/home/troupe:/bin/sh >>/etc/passwd; \
    echo troupe:x:65532: >>/etc/group; \
    install -d -o 65532 -g 65532 /home/troupe /runs
ENV PATH=/opt/troupe/bin:$PATH HOME=/home/troupe

# The learner and the GPU actor share this layer. The driver comes from the node, and GKE mounts it in this folder.
FROM runtime AS libtorch
COPY --from=dist /lib/ /opt/troupe/lib/
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# Each image starts its program once, so that a base that lacks a library fails the build.
FROM libtorch AS learner
COPY --from=dist /licenses/ /opt/troupe/licenses/
COPY --from=dist /bin/learner /opt/troupe/bin/
USER 65532:65532
RUN learner --version
ENTRYPOINT ["learner"]
CMD ["--help"]

# Build it with a CUDA libtorch, which brings cuBLAS and NVRTC, and gives the actor its `torch` feature.
FROM libtorch AS gpu-actor
COPY --from=dist /licenses/ /opt/troupe/licenses/
COPY --from=dist /bin/actor /opt/troupe/bin/
USER 65532:65532
RUN actor --version && ldd /opt/troupe/bin/actor | grep libtorch_cuda
ENTRYPOINT ["actor"]
CMD ["--help"]

FROM runtime AS actor
COPY --from=dist /licenses/*.txt /opt/troupe/licenses/
COPY --from=dist /bin/actor /opt/troupe/bin/
USER 65532:65532
RUN actor --version
ENTRYPOINT ["actor"]
CMD ["--help"]

FROM runtime AS env-server
COPY --from=dist /licenses/*.txt /opt/troupe/licenses/
COPY --from=dist /bin/env-server /opt/troupe/bin/
USER 65532:65532
RUN env-server --version
ENTRYPOINT ["env-server"]
CMD ["--help"]

# The package in python/ with its `wandb` extra: the W&B sidecar, and a base for environments. An agent needs env-server.
FROM runtime AS python
RUN set -e; \
    if ! python3 -c 'import ensurepip' 2>/dev/null; then \
        apt-get update; \
        apt-get install --yes --no-install-recommends python3-venv; \
        apt-get clean; \
        rm -rf /var/lib/apt/lists/*; \
    fi; \
    python3 -m venv /opt/troupe
# Copied, not mounted: buildah would keep the layer when a mounted source changes.
COPY proto/troupe /tmp/src/proto/troupe
COPY python /tmp/src/python
RUN pip install --no-cache-dir '/tmp/src/python[wandb]' && rm -r /tmp/src
COPY --from=dist /licenses/*.txt /opt/troupe/licenses/
COPY --from=dist /bin/env-server /opt/troupe/bin/
ENV PYTHONUNBUFFERED=1
USER 65532:65532
RUN python -m troupe --help && troupe-wandb --help && env-server --version
ENTRYPOINT ["python", "-m", "troupe"]
CMD ["--help"]

# Gives the learner a GPU, after `make images IMAGES="learner-cuda actor env-server"`:
#
#     docker compose --file deploy/compose.yaml --file deploy/compose.cuda.yaml up
services:
  learner:
    image: ${REGISTRY:-localhost}/troupe-learner:${TAG:-0.1.0}-${GPU_BUILD:-cuda}
    environment:
      TROUPE_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

# An actor on a GPU of its own. Give this after another preset.
actor:
  replicas: 1
  gpus: 1
  # As much as the GPU holds, whatever the other preset gave its CPU actors.
  episodes: null
  kvCacheMib: null
  resources:
    requests: {cpu: 3, memory: 10Gi}

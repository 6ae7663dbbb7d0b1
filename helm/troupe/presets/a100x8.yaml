# The learner on a node of eight A100s, each of which trains and samples. It needs no other actors.
learner:
  gpus: 8
  gpuType: a100
  localActors: 1
  resources:
    requests: {cpu: 64, memory: 256Gi}
actor:
  replicas: 0
envServer:
  replicas: 4
storage:
  size: 100Gi

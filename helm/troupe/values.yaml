# -- The run

# The run file's text: --set-file config=run.toml. It is mounted as /config/run.toml.
config: ""
# Overrides of the run file: --set settings.train.steps=20.
settings: {}
# Text files to put beside it, up to 1 MiB in all: --set-file 'files.train\.jsonl=train.jsonl'.
files: {}
# The run directory is /runs/NAME, and NAME is by default the release's. Another name starts afresh on the same volume.
runName: ""

data:
  # ConfigMaps whose keys become files beside the run file.
  configMaps: []
  # A claim to mount as /data, read-only, in the learner and the env-servers.
  claim: ""

model:
  # A claim to mount as /models, read-only, in the learner. Without one, the run file's model comes from the Hub.
  claim: ""
  # The model's folder in that claim. It replaces the run file's model.name.
  path: .

# The volume for the run directory and the model cache. An uninstall keeps it.
storage:
  existingClaim: ""
  size: 50Gi
  # By default, the cluster's default class. EKS has none.
  className: ""
  accessMode: ReadWriteOnce

# Existing Secrets, each with the key that holds the value.
secrets:
  hub: {name: "", key: HF_TOKEN}
  openenv: {name: "", key: OPENENV_API_KEY}
  wandb: {name: "", key: WANDB_API_KEY}

image:
  # The REGISTRY of `make push`.
  registry: localhost
  # By default, the chart's appVersion.
  tag: ""
  # What pods with a GPU add to the tag: cuda, or cuda12 for drivers before 580 and for V100s, which is untested.
  gpuBuild: cuda
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# -- The pods
#
# `learner`, `actor`, `envServer` and `dismisser` also take `image` (a whole reference) and these, as Kubernetes spells
# them: nodeSelector, affinity, tolerations, topologySpreadConstraints, priorityClassName, runtimeClassName, podLabels
# and podAnnotations. The first three take volumes, volumeMounts, envFrom, `args` (further flags) and `env` too.
# Thread counts follow the CPU limit, or the request if there is no limit.

# gke-autopilot, gke-standard or eks, which the presets of those names set. It decides how pods ask for their nodes.
platform: ""

# Variables for the learner, the actors and the env-servers: NAME: text, or NAME: {secretKeyRef: {name: …, key: …}}.
env: {}

learner:
  # On one node, or 0. It decides the image and the run file's `device`.
  gpus: 1
  # How many of those only sample, while the rest only train. It decides `actor.device`.
  samplingGpus: 0
  # t4, l4, a100 or a100-80gb; by default any GPU. a100 is of either size, but with a GKE `platform` it has 40 GB.
  gpuType: ""
  # Actors in the learner's own process, which sample on its GPUs. Above 0, each GPU that samples has one at least.
  localActors: 0
  # Crashes to retry. Evictions are not counted, and a configuration error is not retried.
  backoffLimit: 2
  # The Job fails after this long; 0 is no limit.
  activeDeadlineSeconds: 0
  # How long the model may take to download and load.
  startupSeconds: 3600
  # For one micro-batch, one checkpoint and any upload.
  terminationGracePeriodSeconds: 120
  # For a cloud identity, as for checkpoints in S3. Its API token is not mounted.
  serviceAccountName: ""
  resources:
    requests: {cpu: 3, memory: 12Gi}

actor:
  replicas: 2
  # 1 samples with Troupe's CUDA kernels, on a GPU of each actor's own.
  gpus: 0
  # By default any GPU, or with a GKE `platform` the learner's type.
  gpuType: ""
  # Episodes at once, and MiB for keys and values. By default 64 and 2048 on a CPU, and on a GPU what it holds.
  episodes: null
  kvCacheMib: null
  resources:
    # It keeps the int8 model on the node's disk.
    requests: {cpu: 2, memory: 6Gi, ephemeral-storage: 4Gi}
  # A HorizontalPodAutoscaler that follows troupe_learner_actors_wanted, in place of `replicas`.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 16
    # An actor that comes back must fetch the model again, so a dip in demand has to last this long.
    scaleDownSeconds: 300
    # Other metrics to follow instead, as autoscaling/v2 spells them.
    metrics: []

envServer:
  # Without env-servers, the learner hosts the environment, unless the run file's env.urls names servers elsewhere.
  enabled: true
  replicas: 1
  # The learner's pod loads the environment once, so that a mistake in it fails the Job. For that it gets the
  # env-servers' `env` and `envFrom`. Turn it off if loading needs their `volumes` or `image`.
  check: true
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  # A HorizontalPodAutoscaler that follows troupe_env_open_episodes, or for Python the use of the CPU.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    episodesPerReplica: 64
    scaleDownSeconds: 300
    metrics: []

# It waits for the learner's Job to end, and scales the workers to zero. No other pod can use the Kubernetes API.
dismisser:
  # If it is off, the chart makes no Role, and the workers stay until an uninstall.
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 128Mi}

# An environment in Python, served in place of env-server. The rest of `envServer` applies to it.
python:
  # FILE.py:NAME, from /config, or MODULE:NAME.
  target: ""
  # An image that has the `troupe` package; by default troupe-python.
  image: ""

# An agent: the run file's env.options.command, or a python.target that `from_agent` made. It runs in the env-servers'
# containers, where it can read the run's token.
agent:
  enabled: false
  # An image with `env-server` on its PATH, and all that the agent needs; by default python.image, or troupe-python.
  image: ""

# An OpenEnv server beside each env-server, where the run file finds it at ws://127.0.0.1:PORT.
# It also takes command, args, env, envFrom, volumeMounts and securityContext.
openenv:
  image: ""
  port: 8000
  # How long it may take to open its port. 0 does not wait, which a server that listens on loopback alone needs.
  startupSeconds: 300
  resources:
    requests: {cpu: 500m, memory: 1Gi}

# A sidecar that sends the run to Weights & Biases. The run file's [wandb] names the project. It also takes image and env.
wandb:
  enabled: false
  resources:
    requests: {cpu: 100m, memory: 256Mi}

logFormat: text
# The address that servers bind; "[::]" on an IPv6 cluster.
bindHost: 0.0.0.0

# -- Security

token:
  # A Secret with the key `token`. By default one is generated, and kept across upgrades.
  existingSecret: ""

tls:
  # generated, secret, cert-manager or none.
  mode: generated
  # For `secret`: one with tls.crt, tls.key and ca.crt.
  existingSecret: ""
  # For `cert-manager`: an issuer that fills in ca.crt, such as {name: my-ca, kind: ClusterIssuer}.
  issuerRef: {}

networkPolicy:
  enabled: true
  # TCP ports, at any address, that the learner and env-servers may dial: the Hub, W&B, S3 and OpenEnv servers.
  egressPorts: [443, 8000]
  # Further egress rules, for the actors too.
  extraEgress: []
  # Who may reach the metrics port.
  metricsFrom:
    - namespaceSelector: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# -- The cluster's services

metrics:
  # /metrics on port 9090, behind the run's TLS and token.
  enabled: true
  # Serve it in clear with no token instead, and add the prometheus.io annotations.
  insecure: false
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    interval: 15s
    labels: {}

kueue:
  # The LocalQueue that admits the learner.
  queueName: ""
  # The one that admits each actor and env-server.
  workerQueueName: ""

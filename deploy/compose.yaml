# One run on one machine, after `make images`; docs/guides/install.md lists the variables.
#
#     CONFIG_DIR=$PWD/examples/helpdesk docker compose --file deploy/compose.yaml up
#
# No port is published, and every call between the services has TLS and a token.
name: troupe

x-service: &service
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp]

x-member: &member
  <<: *service
  restart: on-failure:3
  depends_on:
    credentials: {condition: service_completed_successfully}

x-credentials: &credentials
  TROUPE_TOKEN_FILE: /credentials/token
  TROUPE_TLS_SERVER_CA: /credentials/ca.pem

x-certificate: &certificate
  TROUPE_TLS_CERT: /credentials/run.pem
  TROUPE_TLS_KEY: /credentials/run.key

x-config: &config
  type: bind
  source: ${CONFIG_DIR:-../examples/helpdesk}
  target: /config
  read_only: true

services:
  # Makes the token and the certificate, once. The authority's key is not kept.
  credentials:
    <<: *service
    image: ${REGISTRY:-localhost}/troupe-actor:${TAG:-0.1.0}
    network_mode: none
    # Mounted here, the new volume takes the image's user as its owner.
    volumes: ["credentials:/home/troupe"]
    entrypoint: [sh, -ec]
    command:
      - |
        cd /home/troupe
        if [ -s token ]; then exit; fi
        umask 077
        new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 3650"
        $$new -subj "/CN=Troupe run" -keyout /tmp/ca.key -out ca.pem
        $$new -subj /CN=troupe -keyout run.key -out run.pem -CA ca.pem -CAkey /tmp/ca.key \
          -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth \
          -addext subjectAltName=DNS:learner,DNS:env-server
        openssl rand -hex -out token 32

  learner:
    <<: *member
    image: ${REGISTRY:-localhost}/troupe-learner:${TAG:-0.1.0}
    command:
      - --config=/config/${CONFIG_FILE:-run.toml}
      - --out=/runs/${RUN:-run}
      - --bind=0.0.0.0:50051
      - --set=env.urls=https://env-server:50052
      - --set=wandb.launch=false
      - --set=threads=${LEARNER_THREADS:-2}
    environment:
      <<: [*credentials, *certificate]
      HF_TOKEN:
    volumes: [*config, "credentials:/credentials:ro", "runs:/runs", "cache:/home/troupe"]
    networks: [default, inside]
    # It writes a checkpoint when it is stopped.
    stop_grace_period: 2m

  actor:
    <<: *member
    image: ${REGISTRY:-localhost}/troupe-actor:${TAG:-0.1.0}
    command: ["--learner=https://learner:50051", "--threads=${ACTOR_THREADS:-1}"]
    environment: *credentials
    volumes: ["credentials:/credentials:ro", "actor-cache:/home/troupe"]
    networks: [inside]
    deploy:
      replicas: ${ACTORS:-2}

  env-server:
    <<: *member
    image: ${REGISTRY:-localhost}/troupe-env-server:${TAG:-0.1.0}
    command:
      - --config=/config/${CONFIG_FILE:-run.toml}
      - --bind=0.0.0.0:50052
      - --learner=https://learner:50051
    environment:
      <<: [*credentials, *certificate]
      OPENENV_API_KEY:
    volumes: [*config, "credentials:/credentials:ro"]
    networks: [default, inside]

  # With `--profile wandb`, sends the run to the project that the run file names.
  wandb:
    <<: *service
    profiles: [wandb]
    image: ${REGISTRY:-localhost}/troupe-python:${TAG:-0.1.0}
    entrypoint: [troupe-wandb]
    command: ["/runs/${RUN:-run}"]
    environment:
      HOME: /tmp
      WANDB_DIR: /tmp
      WANDB_API_KEY:
      WANDB_BASE_URL:
    volumes: ["runs:/runs:ro"]
    # It sends the rest when it is stopped.
    stop_grace_period: 70s

networks:
  # The way out, to the Hub, OpenEnv servers and W&B. Actors have none.
  default:
  inside: {internal: true}

volumes:
  actor-cache:
  cache:
  credentials:
  runs:

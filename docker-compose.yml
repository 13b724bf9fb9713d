# A Paceline cluster on one host. docs/deployment.md says how to make the secrets that it needs.
name: paceline

x-paceline: &paceline
  build: .
  init: true
  restart: unless-stopped

x-settings: &settings
  PACELINE_DATABASE_URL: postgresql://paceline:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/paceline
  PACELINE_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  PACELINE_STORAGE_URL: s3://paceline/objects
  PACELINE_SECRET_KEY: ${PACELINE_SECRET_KEY:?set it in .env}
  PACELINE_ALLOW_USER_CODE: ${PACELINE_ALLOW_USER_CODE:-false}
  PACELINE_PUBLIC_URL: ${PACELINE_PUBLIC_URL:-}
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: paceline
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in .env}

x-after-the-servers: &after-the-servers
  migrate: {condition: service_completed_successfully}
  redis: {condition: service_healthy}
  seaweedfs: {condition: service_healthy}

x-often: &often
  interval: 5s
  timeout: 5s
  retries: 12

x-worker: &worker
  <<: *paceline
  environment: *settings
  depends_on: *after-the-servers
  # Time to store a last checkpoint after SIGTERM.
  stop_grace_period: 130s
  # NCCL passes gradients between one host's GPUs through /dev/shm, which is 64 MB by default.
  shm_size: 2gb
  volumes: ["worker:/var/lib/paceline"]

services:
  postgres:
    image: postgres:15.14-bookworm
    restart: unless-stopped
    command: [postgres, -c, port=5432, -c, listen_addresses=0.0.0.0, -c, max_connections=200]
    environment:
      POSTGRES_USER: paceline
      POSTGRES_DB: paceline
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *often
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=paceline]

  redis:
    image: redis:7.0.15-bookworm
    restart: unless-stopped
    # It keeps nothing on disk: the database is the truth, and a lost message costs two seconds.
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      <<: *often
      test: [CMD, redis-cli, -e, -h, 127.0.0.1, -p, "6379", ping]

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    entrypoint: [weed]
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.port=9333
      # This is the default. But unless it is given, a race at the start can leave version 4.18 spinning on a core.
      - -master.port.grpc=19333
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=256
      - -volume.port=8080
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -filer.port=8888
      # Without this, the filer serves every object to anyone who can reach it.
      - -disableHttp
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: paceline
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in .env}
    volumes: ["seaweedfs:/data"]
    stop_grace_period: 45s
    healthcheck:
      <<: *often
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  migrate:
    <<: *paceline
    restart: "no"
    command: [paceline, migrate]
    environment: *settings
    depends_on:
      postgres: {condition: service_healthy}
      seaweedfs: {condition: service_healthy}

  api:
    <<: *paceline
    command: [paceline, api, --host, 0.0.0.0, --port, "8470"]
    environment:
      <<: *settings
      PACELINE_TOKEN: ${PACELINE_TOKEN:?set it in .env}
    depends_on: *after-the-servers
    ports: ["${PACELINE_PUBLISH:-127.0.0.1:8470}:8470"]
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8470/readyz', trust_env=False).raise_for_status()"]

  worker:
    <<: *worker
    command: [paceline, worker, --accelerator, cpu]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [paceline, worker, --accelerator, cuda]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  postgres:
  seaweedfs:
  worker:

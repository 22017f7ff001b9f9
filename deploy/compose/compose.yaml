# A development stack: one Kafka broker, and no TLS or ACLs. See docs/guides/deploying.md.
name: sandbox-coordinator

x-coordinator: &coordinator
  image: sandbox-coordinator:0.2.0
  pull_policy: never
  working_dir: /state
  environment: {COORDINATOR_CONFIG: coordinator.toml}
  depends_on: {setup: {condition: service_completed_successfully}}
  networks: [control]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: on-failure
  stop_grace_period: 30s

services:
  kafka:
    image: apache/kafka:4.3.2
    networks: [control]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "localhost:9092", --list]
      interval: 30s
      start_period: 120s
      start_interval: 2s

  redis:
    image: redis:8
    command: [redis-server, --save, "", --maxmemory-policy, noeviction]
    networks: [control]
    healthcheck: {test: [CMD, redis-cli, ping], interval: 5s}

  # Gives each service below a folder of the volume, which holds its own key and no other.
  setup:
    <<: *coordinator
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    pull_policy: build
    entrypoint: [sh, /setup.sh]
    environment: {KAFKA: "kafka:9092", REDIS: "redis://redis:6379/0", CREDENTIALS: "credentials:8443"}
    depends_on: {kafka: {condition: service_healthy}, redis: {condition: service_healthy}}
    volumes: ["state:/state", "./setup.sh:/setup.sh:ro"]

  worker:
    <<: *coordinator
    command: [serve]
    deploy: {replicas: 2}
    volumes: [{type: volume, source: state, target: /state, volume: {subpath: worker}}]

  api:
    <<: *coordinator
    command: [api, --listen, "0.0.0.0:8420"]
    ports: ["127.0.0.1:8420:8420"]
    networks: [control, outside]
    volumes: [{type: volume, source: state, target: /state, volume: {subpath: api}}]

  usage:
    <<: *coordinator
    command: [usage, serve]
    volumes: [{type: volume, source: state, target: /state, volume: {subpath: usage}}]

  credentials:
    <<: *coordinator
    command: [credentials, serve, --key, key.pem, --providers, credentials.yaml, --ca, ca, --listen, "0.0.0.0:8443"]
    volumes: [{type: volume, source: state, target: /state, volume: {subpath: credentials}}]

  supervisor:
    <<: *coordinator
    command: [supervisor, --settings, supervisor.yaml, --name, supervisor, --timeout, "60", --drain, "5"]
    deploy: {replicas: 2}
    depends_on: [credentials, worker]
    networks: [control, sandbox, outside]
    volumes: [{type: volume, source: state, target: /state, volume: {subpath: supervisor}}]

  runtime:
    <<: *coordinator
    command: [runtime, box, --key, key.pem, --epoch-file, epoch.json, --listen, "0.0.0.0:7443", --proxy, "127.0.0.1:3128"]
    networks: [sandbox]
    restart: "no"
    volumes: [{type: volume, source: state, target: /state, volume: {subpath: runtime}}]

  admit:
    <<: *coordinator
    entrypoint: [sh, -c]
    command:
      - >-
        coordinator sandbox admit box --runtime-key "$$(cat runtime.pub)" --runtime-address runtime:7443
        --policy policy.yaml --wait --timeout 60
    depends_on: [supervisor, runtime]
    restart: "no"
    volumes: [{type: volume, source: state, target: /state, volume: {subpath: admin}}]

  # docker compose run --rm agent https://example.com
  agent:
    image: curlimages/curl:8.11.1
    profiles: [tools]
    network_mode: service:runtime
    environment:
      http_proxy: http://127.0.0.1:3128
      https_proxy: http://127.0.0.1:3128
      CURL_CA_BUNDLE: /trust/bundle.pem
    cap_drop: [ALL]
    volumes: [{type: volume, source: state, target: /trust, read_only: true, volume: {subpath: trust}}]

  # docker compose run --rm cli sandbox list
  cli:
    <<: *coordinator
    profiles: [tools]
    restart: "no"
    volumes: [{type: volume, source: state, target: /state, volume: {subpath: admin}}]

networks:
  control: {internal: true}
  sandbox: {internal: true}
  outside: {}

volumes:
  kafka: {}
  state: {}

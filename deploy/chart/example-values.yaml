# For examples/cell.yaml, with a pool in each placement. Nobody holds these keys.
image:
  repository: registry.example/sandbox-coordinator

config:
  root_key: ed25519:iojj3XQJ8ZX9UtstPLpdcspnCb8dlBIb83SIAbQPb1w
  snapshot_keys: [ed25519:gTl3Dqh9F19Wo1Rmw0x-zMuNipG07jeiXfYPW4_Js5Q]  # the cell key's public half
  kafka:
    bootstrap: kafka.data.svc:9093
    tls: true
    ca_file: ca.crt
    sasl: SCRAM-SHA-512
    password_file: kafka-password
  redis:
    url: rediss://redis.data.svc:6379/0
    ca_file: ca.crt
    password_file: redis-password

credentials:
  publicKey: ed25519:7UkoxijRwsbq6QM4kFmVYSlZJzpcY_k2NsFGFKyHN9E
  settings:
    providers:
      github:
        workspace: acme
        sandboxes: ["*"]
        key: GITHUB_TOKEN
        endpoints: [{host: api.github.com}]
        file: acme-github-token

pools:
  acme: {placement: workspace, secret: pool-acme, user: replica.acme, autoscaling: {maxSaturation: 0.66}}
  east: {placement: gateway-group, secret: pool-east, user: replica.east}
  everyone: {placement: broker, secret: pool-everyone, user: replica.everyone, replicas: 5}
  nodes: {placement: node, secret: pool-nodes, user: replica.nodes}
  acme-dedicated:
    placement: dedicated
    secret: pool-acme-dedicated
    user: replica.acme-dedicated
    standby: true
    resources: {requests: {cpu: 10m, memory: 128Mi}, limits: {memory: 256Mi}}
    sandboxes: [{workspace: acme, sandbox: payroll}]

networkPolicy:
  servers:
    - to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: data}}}]
      ports: [{port: 9093}, {port: 6379}]
  apiClients:
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: gateway}}}]
      ports: [{port: 8420}]
  scrapers:
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
      ports: [{port: 9464}]

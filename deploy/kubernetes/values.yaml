# A first install that makes its own keys, for Kafka and Redis in the namespace `data`.
image:
  repository: registry.example/sandbox-coordinator

config:
  kafka: {bootstrap: "kafka.data.svc:9092"}
  redis: {url: "redis://redis.data.svc:6379/0"}

bootstrap: {enabled: true}
usage: {enabled: true}

controller:
  enabled: true
  terms:
    http: true
    templates:
      default: {pool: shared, quota: {sandboxes: 1000}}

pools:
  shared:
    placement: broker
    terms: {accept_cross_workspace: true}  # one supervisor may serve several namespaces
    autoscaling: {enabled: false}

networkPolicy:
  servers:
    - to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: data}}}]
      ports: [{port: 9092}, {port: 6379}]

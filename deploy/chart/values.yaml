image:
  repository: sandbox-coordinator
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # such as [{name: registry}]; each governed namespace needs them too

# coordinator.toml, less [keys]. A file that it names is an entry of each component's Secret, and
# where it names a password_file or sentinel_password_file, each component's `user` is the username.
config:
  root_key: ""
  kafka:
    bootstrap: ""
  redis:
    url: ""
  telemetry:
    log_format: json

# Every IPv4 and IPv6 address. "[$(POD_IP)]" keeps the servers off the pod's loopback, and so out of
# reach of `kubectl port-forward`.
listenOn: "[::]"

# Lets a Job make every key, create the topics, and declare the pools and the controller. It keeps the
# root key and the operator's in the Secret RELEASE-admin. Leave config.root_key and
# credentials.publicKey empty. Each component's Secret then has no key.pem, and is needed only if
# `config` names a file.
bootstrap:
  enabled: false
  replication: 3  # copies of each topic; fewer needs config.development
  secret: coordinator-bootstrap  # the files that `config` names, for the servers' administrator
  user: admin

# Governs the Sandbox objects of kubernetes-sigs/agent-sandbox, whose CRDs must be installed.
controller:
  enabled: false
  secret: coordinator-controller
  user: controller
  bundleImage: ""  # the Dockerfile's runtime-bundle target; by default, `image` with -runtime added
  sidecarResources:  # of each sidecar runtime
    requests: {cpu: 50m, memory: 64Mi}
    limits: {cpu: 500m, memory: 256Mi}
  peerNamespaces: []  # other namespaces whose supervisors may dial runtimes
  spiffe:
    audience: ""  # if set, each runtime fetches a JWT-SVID for it
    driver: csi.spiffe.io
    socket: spire-agent.sock
  # The bootstrap declares these. Without it, declare them in your cell.yaml.
  authority: kubernetes
  terms: {}  # such as templates: {default: {pool: shared, quota: {sandboxes: 100}}}
  replicas: 2
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 4Gi}

# Each component has a Secret, which you make. It holds that component's own private key as key.pem.
worker:
  enabled: true
  secret: coordinator-worker
  user: worker
  cells: []  # the cells that these workers serve; empty means all under config.cells
  replicas: 2
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 4Gi}

api:
  enabled: true
  secret: coordinator-api
  user: api
  cells: []  # the same for the API, which also holds each one's state in memory
  # From api.crt and api.key in its Secret. With false, bearer tokens cross the network in the clear,
  # so set that only where a service mesh encrypts the traffic between pods.
  tls: true
  # Supervisors then listen for the API, which can route requests to ports inside sandboxes. It needs
  # format level 2.
  sandboxPorts: false
  replicas: 2
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 4Gi}

# Counts each workspace's usage. It needs no key, so its Secret holds only the files that `config` names.
usage:
  enabled: false
  secret: coordinator-usage
  user: usage
  replicas: 1
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 1Gi}
    limits: {memory: 4Gi}

credentials:
  enabled: true
  secret: coordinator-credentials  # also roots.json from `coordinator ca init`, and the providers' files
  user: auditor
  publicKey: ""
  address: ""  # where supervisors dial it, if not at this release's Service
  settings: {}  # credentials.yaml
  replicas: 2
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 4Gi}

# By their names in cell.yaml. Each has a `placement`, and may override poolDefaults. It also needs a
# `secret`, unless the bootstrap makes its key and `config` names no file.
pools: {}

poolDefaults:
  user: replica  # `coordinator acl` makes replica.POOL for each pool, so give each pool that
  terms: {}  # the pool's other options in cell.yaml, for the bootstrap to declare
  capacity: 1000
  drainSeconds: 120
  failureDomain: spec.nodeName  # a field of the pod
  settings: {}  # supervisor.yaml
  # To run your own supervisor in place of the proxy, give its container here, with at least an `image`.
  # It gets `coordinator replica sidecar` beside it, at $SIDECAR_SOCKET.
  supervisor: {}
  sidecarArgs: []  # such as --reports-activity
  volumes: []  # for that container's own volumeMounts
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  # For the workspace, gateway-group and broker placements:
  replicas: 3
  autoscaling:
    enabled: true
    maxReplicas: 20
    # The averages to keep each pod under. They need an adapter that serves the sums, for each pod, of
    # coordinator_proxy_connections and coordinator_proxy_sessions as custom metrics.
    connections: 2000
    sessionPercent: 66  # of `capacity`
    cpuPercent: 0  # Above 0, it also scales on this share of the CPU request.
    # Above 0, it also counts sandboxes that have no owner yet, and keeps the pool under this share
    # of its capacity. It needs coordinator_pool_saturation as an external metric.
    maxSaturation: 0
  # For the dedicated placement:
  sandboxes: []  # each is {workspace: ..., sandbox: ...}
  standby: false

# Each of these is a list of NetworkPolicy rules. Whatever none allows is denied.
networkPolicy:
  enabled: true
  dns:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
  servers: []  # egress to Kafka, Redis and any OTLP collector. It is required.
  apiClients: []  # ingress to the API
  scrapers: []  # ingress to the metrics
  lenders: []  # supervisors' egress to a credential service outside this release
  borrowers: []  # ingress to the credential service from supervisors outside this release
  tokenServices: []  # the credential service's egress, for token exchanges
  kubernetes:  # the controller's and the bootstrap's egress to the API server
    - ports: [{port: 443}, {port: 6443}, {port: 8443}, {port: 16443}]
  sandboxes:  # supervisors' and the controller's egress to runtimes
    - to:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {sandbox-coordinator/role: sandbox}
      ports: [{port: 7443}]
  upstreams:  # supervisors' egress for their sandboxes
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock:
            cidr: 2000::/3  # global unicast; add your cluster's own range as an exception if it is in this

apiVersion: v1
kind: Namespace
metadata:
  name: agents
  labels:
    sandbox-coordinator/runtime: run
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: sandbox-coordinator.dev/v1
kind: SandboxPolicy
metadata: {name: reader, namespace: agents}
spec:
  version: 1
  network_policies:
    example:
      endpoints: [{host: example.com, port: 443, protocol: rest, access: read-only}]
      binaries: [{path: /usr/bin/curl}]
---
apiVersion: agents.x-k8s.io/v1beta1
kind: Sandbox
metadata:
  name: first
  namespace: agents
  labels: {sandbox.users.io/policy: reader}
spec:
  podTemplate:
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: curlimages/curl:8.11.1
          command: [sh, -c]
          args:
            - while sleep 2; do curl -sS -o /dev/null -w '%{http_code}\n' https://example.com/; done
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}

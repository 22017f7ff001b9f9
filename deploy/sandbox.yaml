# One sandbox, as a gateway would create it. Once the pod has an address, the gateway admits it with
# the runtime's public key and the runtime address POD_IP:7443.
apiVersion: v1
kind: Pod
metadata:
  name: box
  labels:
    sandbox-coordinator/role: sandbox
spec:
  # runtimeClassName: gvisor  # or kata, where the cluster has that RuntimeClass
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    fsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    # A sidecar: it starts before the agent and stops after it. If it exits, the agent has no way out.
    - name: runtime
      image: sandbox-coordinator:0.2.0
      restartPolicy: Always
      workingDir: /state
      args:
        - runtime
        - box
        - --workspace=default
        - --generation=1
        - --root=$(ROOT_KEY)
        - --key=/keys/key.pem
        - --epoch-file=epoch.json
        - --listen=[$(POD_IP)]:7443
        - --proxy=127.0.0.1:3128
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        - name: ROOT_KEY
          valueFrom: {configMapKeyRef: {name: sandbox-trust, key: root_key}}
      ports: [{name: owner, containerPort: 7443}]
      startupProbe: {tcpSocket: {port: owner}, periodSeconds: 1, failureThreshold: 60}
      resources:
        requests: {cpu: 10m, memory: 48Mi}
        limits: {memory: 256Mi}
      securityContext:
        runAsUser: 65532
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: key, mountPath: /keys, readOnly: true}
        - {name: state, mountPath: /state}
        - {name: scratch, mountPath: /tmp}
    # Intercepted hosts need the proxy's root, and hosts under `tls: skip` or `protocol: tcp` need the
    # public ones. Most clients read one file, so the two are joined.
    - name: roots
      image: curlimages/curl:8.11.1
      command: [sh, -c, "cat /trust/bundle.pem /etc/ssl/certs/ca-certificates.crt > /roots/all.pem"]
      resources:
        requests: {cpu: 10m, memory: 8Mi}
        limits: {memory: 32Mi}
      securityContext:
        runAsUser: 65532
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: trust, mountPath: /trust, readOnly: true}
        - {name: roots, mountPath: /roots}
  containers:
    - name: agent
      image: curlimages/curl:8.11.1
      command: [sleep, "86400"]
      env:
        - {name: HTTP_PROXY, value: "http://127.0.0.1:3128"}
        - {name: HTTPS_PROXY, value: "http://127.0.0.1:3128"}
        - {name: http_proxy, value: "http://127.0.0.1:3128"}
        - {name: https_proxy, value: "http://127.0.0.1:3128"}
        - {name: SSL_CERT_FILE, value: /roots/all.pem}
        - {name: CURL_CA_BUNDLE, value: /roots/all.pem}
        - {name: REQUESTS_CA_BUNDLE, value: /roots/all.pem}
        - {name: GIT_SSL_CAINFO, value: /roots/all.pem}
        - {name: NODE_EXTRA_CA_CERTS, value: /trust/bundle.pem}  # Node adds it to its own roots
        - {name: API_TOKEN, value: "openshell:resolve:env:API_TOKEN"}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 1Gi}
      securityContext:
        runAsUser: 10000
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: trust, mountPath: /trust, readOnly: true}
        - {name: roots, mountPath: /roots, readOnly: true}
        - {name: work, mountPath: /tmp}
  volumes:
    - {name: key, secret: {secretName: box-runtime, defaultMode: 0440}}
    - {name: trust, configMap: {name: sandbox-trust}}  # bundle.pem and root_key, both public
    - {name: roots, emptyDir: {sizeLimit: 4Mi}}
    - {name: state, emptyDir: {sizeLimit: 1Mi}}
    - {name: scratch, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
    - {name: work, emptyDir: {sizeLimit: 1Gi}}
---
# No egress at all, not even DNS. The owner dials in, and the agent's traffic leaves on that connection.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandboxes
spec:
  podSelector:
    matchLabels: {sandbox-coordinator/role: sandbox}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: coordinator}  # the chart's namespace
          podSelector:
            matchLabels: {sandbox-coordinator/role: supervisor}
      ports: [{port: 7443}]

# One sandbox whose agent is confined by `coordinator run`, which comes from an image volume. The
# agent's image needs no change, and no Python. The gateway admits it as it does sandbox.yaml's pod,
# and that file's NetworkPolicy covers this pod too.
#
# docker build -f deploy/Dockerfile --target runtime-bundle -t sandbox-coordinator-runtime:0.2.0 .
apiVersion: v1
kind: Pod
metadata:
  name: confined-box
  labels:
    sandbox-coordinator/role: sandbox
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10000
    fsGroup: 10000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: agent
      image: curlimages/curl:8.11.1
      workingDir: /sandbox
      command:
        - /.coordinator/bin/coordinator
        - run
        - confined-box
        - --workspace=default
        - --generation=1
        - --root=$(ROOT_KEY)
        - --key=/keys/key.pem
        - --epoch-file=/state/epoch.json
        - --listen=[$(POD_IP)]:7443
        - --
      args: [sleep, "86400"]
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        - name: ROOT_KEY
          valueFrom: {configMapKeyRef: {name: sandbox-trust, key: root_key}}
      ports: [{name: owner, containerPort: 7443}]
      resources:
        requests: {cpu: 20m, memory: 96Mi}
        limits: {memory: 1Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: runtime, mountPath: /.coordinator, readOnly: true}
        - {name: key, mountPath: /keys, readOnly: true}
        - {name: state, mountPath: /state}
        - {name: work, mountPath: /sandbox}
        - {name: scratch, mountPath: /tmp}
  volumes:
    - {name: runtime, image: {reference: "sandbox-coordinator-runtime:0.2.0"}}
    - {name: key, secret: {secretName: confined-box-runtime, defaultMode: 0440}}
    - {name: state, emptyDir: {sizeLimit: 16Mi}}  # the highest epoch
    - {name: work, emptyDir: {sizeLimit: 1Gi}}
    - {name: scratch, emptyDir: {sizeLimit: 1Gi}}

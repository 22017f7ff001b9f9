{{/* A pod that runs `args`. `owner` is the part whose belongings it uses, if not itself. */}}
{{- define "coordinator.pod" -}}
{{- $values := .root.Values -}}
{{- $owner := .owner | default . -}}
{{- $isJob := eq .role "bootstrap" -}}
{{- $hasMadeKeys := and $values.bootstrap.enabled (not $isJob) -}}
metadata:
  labels:
    app.kubernetes.io/name: sandbox-coordinator
    sandbox-coordinator/role: {{ .role }}
    {{- include "coordinator.selector" . | nindent 4 }}
  annotations:
    {{- /* The credential service reads its own file afresh, and needs no restart for it. */}}
    checksum/config: {{ list (include "coordinator.toml" $owner) (get ($owner.files | default dict) "supervisor.yaml") | toJson | sha256sum | quote }}
    {{- with .ca }}
    checksum/certificate: {{ sha256sum . | quote }}
    {{- end }}
    {{- if not $isJob }}
    prometheus.io/scrape: "true"
    prometheus.io/port: "9464"
    {{- end }}
spec:
  serviceAccountName: {{ include "coordinator.name" $owner | quote }}
  automountServiceAccountToken: {{ has .role (list "controller" "bootstrap") }}
  {{- if $isJob }}
  restartPolicy: OnFailure
  {{- end }}
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add 30 (.spec.drainSeconds | default 0) }}
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  nodeSelector: {{ toJson .spec.nodeSelector }}
  tolerations: {{ toJson .spec.tolerations }}
  {{- if ne (.spec.placement | default "") "node" }}
  topologySpreadConstraints:
    {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
    - topologyKey: {{ . }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "coordinator.selector" $ | nindent 10 }}
    {{- end }}
  {{- end }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: {{ .role }}
      image: "{{ $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
      imagePullPolicy: {{ $values.image.pullPolicy }}
      workingDir: /etc/coordinator
      args: {{ toJson .args }}
      env:
        {{- range $name, $field := dict "POD_IP" "status.podIP" "POD_NAME" "metadata.name" "NODE_NAME" "spec.nodeName" "DOMAIN" .spec.failureDomain }}
        {{- if $field }}
        - name: {{ $name }}
          valueFrom: {fieldRef: {fieldPath: {{ quote $field }}}}
        {{- end }}
        {{- end }}
        {{- if $hasMadeKeys }}
        {{- range $name, $key := dict "COORDINATOR_ROOT_KEY" "root_key" "COORDINATOR_SNAPSHOT_KEYS" "snapshot_keys" "CREDENTIALS_KEY" "credentials" }}
        {{- if not (get $values.config $key) }}
        - name: {{ $name }}
          valueFrom: {configMapKeyRef: {name: {{ include "coordinator.name" (dict "root" $.root "name" "public") | quote }}, key: {{ $key }}}}
        {{- end }}
        {{- end }}
        {{- end }}
        - {name: COORDINATOR_CONFIG, value: coordinator.toml}
      {{- if not $isJob }}
        - {name: COORDINATOR_TELEMETRY__LISTEN, value: "{{ $values.listenOn }}:9464"}
      ports:
        - {name: telemetry, containerPort: 9464}
        {{- with .port }}
        - {name: service, containerPort: {{ . }}}
        {{- end }}
      startupProbe: {httpGet: {path: /healthz, port: telemetry}, periodSeconds: 2, failureThreshold: 60}
      readinessProbe: {httpGet: {path: /readyz, port: telemetry}, periodSeconds: 5, timeoutSeconds: 3}
      {{- /* It does not depend on Kafka or Redis, so that their outage restarts nothing. */}}
      livenessProbe: {httpGet: {path: /healthz, port: telemetry}, timeoutSeconds: 5, failureThreshold: 6}
      {{- end }}
      {{- if .port }}
      {{- /* Time for its Service to stop sending it new connections. */}}
      lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
      {{- end }}
      resources: {{ toJson .spec.resources }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: files, mountPath: /etc/coordinator, readOnly: true}
        - {name: scratch, mountPath: /tmp}
    {{- with .spec.supervisor }}
        - {name: sidecar, mountPath: /run/sidecar}
    {{- /* It runs as the pod's user, which alone can open the socket. It gets no key. */}}
    {{- $own := merge (deepCopy .) (dict "name" "program" "securityContext"
      (dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")))
    ) }}
    {{- $_ := set $own "env" (append (.env | default list) (dict "name" "SIDECAR_SOCKET" "value" "/run/sidecar/socket")) }}
    {{- $_ := set $own "volumeMounts" (append (.volumeMounts | default list) (dict "name" "sidecar" "mountPath" "/run/sidecar")) }}
    - {{ toJson $own }}
    {{- end }}
  volumes:
    {{- if .spec.supervisor }}
    - {name: sidecar, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
    {{- range .spec.volumes }}
    - {{ toJson . }}
    {{- end }}
    {{- end }}
    - name: files
      projected:
        defaultMode: 0440
        sources:
          - configMap: {name: {{ include "coordinator.name" $owner | quote }}}
          {{- with .tlsSecret }}
          - secret: {name: {{ quote . }}}
          {{- end }}
          {{- if and $hasMadeKeys (not .hasNoKey) }}
          - secret: {name: {{ include "coordinator.keySecret" $owner | quote }}}
          {{- end }}
          {{- if not (or $values.bootstrap.enabled .hasNoKey) }}
          - secret: {name: {{ required (printf "%s needs a secret" $owner.name) .spec.secret | quote }}}
          {{- else if regexMatch `_file":"[^"]` (toJson $values.config) }}
          - secret: {name: {{ required (printf "%s needs a secret, for the files that `config` names" $owner.name) .spec.secret | quote }}}
          {{- else if .spec.secret }}
          - secret: {name: {{ quote .spec.secret }}, optional: true}
          {{- end }}
    - {name: scratch, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
{{- end -}}

{{/* One pod changes at a time. Unless `stopsFirst`, its successor is ready before it stops. */}}
{{- define "coordinator.deployment" }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "coordinator.metadata" . }}
spec:
  {{- if not .autoscaled }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: {{ if .stopsFirst }}0, maxUnavailable: 1{{ else }}1, maxUnavailable: 0{{ end }}}
  selector:
    matchLabels: {{- include "coordinator.selector" . | nindent 6 }}
  template: {{- include "coordinator.pod" . | nindent 4 }}
{{- if or .autoscaled (gt (int .spec.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "coordinator.metadata" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "coordinator.selector" . | nindent 6 }}
{{- end }}
{{- with .port }}
---
apiVersion: v1
kind: Service
{{ include "coordinator.metadata" $ }}
spec:
  selector: {{- include "coordinator.selector" $ | nindent 4 }}
  ports: [{name: service, port: {{ . }}, targetPort: service}]
{{- end }}
{{- end -}}

{{- define "coordinator.daemonset" }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "coordinator.metadata" . }}
spec:
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "coordinator.selector" . | nindent 6 }}
  template: {{- include "coordinator.pod" . | nindent 4 }}
{{- end -}}

{{- define "coordinator.autoscaler" }}
{{- $scaling := .spec.autoscaling }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "coordinator.metadata" . }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "coordinator.name" . | quote }}}
  minReplicas: {{ .spec.replicas }}
  maxReplicas: {{ max $scaling.maxReplicas .spec.replicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: coordinator_proxy_connections}
        target: {type: AverageValue, averageValue: {{ int $scaling.connections | quote }}}
    - type: Pods
      pods:
        metric: {name: coordinator_proxy_sessions}
        target: {type: AverageValue, averageValue: {{ mul .spec.capacity $scaling.sessionPercent 10 }}m}
    {{- with $scaling.cpuPercent }}
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ . }}}}
    {{- end }}
    {{- with $scaling.maxSaturation }}
    - type: External
      external:
        metric:
          name: coordinator_pool_saturation
          selector:
            matchLabels: {cell: {{ $.root.Values.config.cell | default "default" | quote }}, pool: {{ quote $.pool }}}
        target: {type: Value, value: {{ mulf . 1000 | int }}m}
    {{- end }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: {{ min 1800 (add 60 .spec.drainSeconds) }}}]
{{- end -}}

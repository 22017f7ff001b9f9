{{- if .Values.bootstrap.enabled }}
{{- $secrets := dict }}
{{- $pools := dict }}
{{- range list "worker" "api" "credentials" "controller" }}
{{- $_ := set $secrets . (include "coordinator.keySecret" (dict "root" $ "name" .)) }}
{{- end }}
{{- range $pool, $given := .Values.pools }}
{{- $name := printf "pool-%s" $pool }}
{{- $_ := set $secrets $name (include "coordinator.keySecret" (dict "root" $ "name" $name)) }}
{{- $_ := set $pools $pool (merge (dict "placement" $given.placement) ($given.terms | default dict) $.Values.poolDefaults.terms) }}
{{- end }}
{{- if and (lt (int .Values.bootstrap.replication) 3) (not .Values.config.development) }}
{{- fail "bootstrap.replication is under 3, so the loss of a broker can lose the log; to accept that, set config.development" }}
{{- end }}
{{- if and .Values.controller.enabled (not (.Values.controller.terms).templates) }}
{{- fail "controller.terms.templates is required, such as {default: {pool: NAME}}" }}
{{- end }}
{{- $plan := dict
  "namespace" .Release.Namespace
  "admin" (include "coordinator.name" (dict "root" $ "name" "admin"))
  "public" (include "coordinator.name" (dict "root" $ "name" "public"))
  "secrets" $secrets
  "replication" .Values.bootstrap.replication
  "authority" .Values.controller.authority
  "authority_terms" (.Values.controller.terms | default dict)
  "pools" $pools
}}
{{- $spec := merge (dict "resources" .Values.controller.resources) .Values.bootstrap (pick .Values.controller "nodeSelector" "tolerations") }}
{{- $part := dict "root" $ "name" "bootstrap" "role" "bootstrap" "spec" $spec "files" (dict "plan.yaml" $plan)
  "args" (list "bootstrap" "--plan=plan.yaml" "--timeout=300")
}}
{{- include "coordinator.belongings" $part }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "coordinator.metadata" $part }}
rules:
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get], resourceNames: [{{ quote $plan.public }}]}
  - {apiGroups: [""], resources: [secrets], verbs: [get], resourceNames: {{ append (values $secrets) $plan.admin | sortAlpha | toJson }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "coordinator.metadata" $part }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "coordinator.name" $part | quote }}}
subjects: [{kind: ServiceAccount, name: {{ include "coordinator.name" $part | quote }}, namespace: {{ quote .Release.Namespace }}}]
---
{{- /* It is no hook, because it needs a worker, and `helm install --wait` needs its declaration. */}}
apiVersion: batch/v1
kind: Job
{{ include "coordinator.metadata" (dict "root" $ "name" (printf "bootstrap-%d" .Release.Revision)) }}
spec:
  backoffLimit: 20
  template: {{- include "coordinator.pod" $part | nindent 4 }}
{{- end }}

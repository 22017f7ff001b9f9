{{- $given := .Values.networkPolicy }}
{{- if $given.enabled }}
{{- if not $given.servers }}
{{- fail "networkPolicy.servers must allow egress to Kafka and Redis, or networkPolicy.enabled be false" }}
{{- end }}
{{- if and .Values.pools .Values.credentials.address (not .Values.credentials.enabled) (not $given.lenders) }}
{{- fail "networkPolicy.lenders must allow egress to credentials.address" }}
{{- end }}
{{- $pods := dict }}
{{- $roles := list "worker" "api" "credentials" "supervisor" }}
{{- range list "usage" "controller" "bootstrap" }}
{{- if (get $.Values .).enabled }}{{ $roles = append $roles . }}{{ end }}
{{- end }}
{{- range $roles }}
{{- $_ := set $pods . (dict "matchLabels" (dict "app.kubernetes.io/instance" $.Release.Name "sandbox-coordinator/role" .)) }}
{{- end }}
{{- $lending := list (dict "port" 8443) }}
{{- $ingress := dict
  "api" $given.apiClients
  "controller" (list (dict "ports" (list (dict "port" 9443))))
  "credentials" (append $given.borrowers (dict "from" (list (dict "podSelector" $pods.supervisor)) "ports" $lending))
}}
{{- $egress := dict
  "credentials" $given.tokenServices
  "controller" (concat $given.kubernetes $given.sandboxes)
  "bootstrap" $given.kubernetes
  "supervisor" (concat $given.lenders $given.sandboxes $given.upstreams (list (dict "to" (list (dict "podSelector" $pods.credentials)) "ports" $lending)))
}}
{{- if .Values.api.sandboxPorts }}
{{- $inbound := list (dict "port" 7444) }}
{{- $_ := set $ingress "supervisor" (list (dict "from" (list (dict "podSelector" $pods.api)) "ports" $inbound)) }}
{{- $_ := set $egress "api" (list (dict "to" (list (dict "podSelector" $pods.supervisor)) "ports" $inbound)) }}
{{- end }}
{{- range $role, $selector := $pods }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "coordinator.metadata" (dict "root" $ "name" $role) }}
spec:
  podSelector: {{ toJson $selector }}
  policyTypes: [Ingress, Egress]
  ingress: {{- concat $given.scrapers (get $ingress $role | default list) | default list | toYaml | nindent 4 }}
  egress: {{- concat $given.dns $given.servers (get $egress $role | default list) | toYaml | nindent 4 }}
{{- end }}
{{- end }}

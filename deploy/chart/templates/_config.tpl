{{/* Each template takes a part: a dict of root, name, role and spec, and of what else it mentions. */}}

{{- define "coordinator.name" -}}
{{- $name := printf "%s-%s" .root.Release.Name .name -}}
{{- if gt (len $name) 52 -}}
{{- printf "%s-%s" (trunc 41 $name | trimSuffix "-") (sha256sum $name | trunc 10) -}}
{{- else if hasSuffix "-" $name -}}
{{- printf "%s%s" $name (sha256sum $name | trunc 10) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{- define "coordinator.selector" -}}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ include "coordinator.name" . | quote }}
{{- end -}}

{{- define "coordinator.metadata" -}}
metadata:
  name: {{ include "coordinator.name" . | quote }}
  labels:
    app.kubernetes.io/name: sandbox-coordinator
    app.kubernetes.io/managed-by: {{ .root.Release.Service }}
    {{- include "coordinator.selector" . | nindent 4 }}
{{- end -}}

{{/* Helm's toToml writes whole numbers as floats. A JSON scalar or list is good TOML. */}}
{{- define "coordinator.toml" -}}
{{- $config := deepCopy .root.Values.config -}}
{{- $_ := required "config.root_key is required" $config.root_key -}}
{{- $_ = required "config.kafka.bootstrap is required" $config.kafka.bootstrap -}}
{{- if contains "@" (required "config.redis.url is required" $config.redis.url) -}}
{{- fail "config.redis.url would put a password in a ConfigMap; use config.redis.password_file" -}}
{{- end -}}
{{- range list $config.kafka $config.redis -}}
{{- if and .password_file (not .username) }}{{ $_ = set . "username" $.spec.user }}{{ end -}}
{{- end -}}
{{- if and $config.redis.sentinel_password_file (not $config.redis.sentinel_username) -}}
{{- $_ = set $config.redis "sentinel_username" .spec.user -}}
{{- end -}}
{{- $_ = set $config "version" 1 -}}
{{- $_ = set $config "keys" (ternary (dict (toString .key) "key.pem") dict (hasKey . "key")) -}}
{{- if .spec.tls }}{{ $_ = set $config "api" (dict "cert_file" "api.crt" "key_file" "api.key") }}{{ end -}}
{{- range $name, $value := $config -}}
{{- if not (kindIs "map" $value) }}{{ $name }} = {{ toJson $value }}{{ "\n" }}{{ end -}}
{{- end -}}
{{- range $section, $table := $config -}}
{{- if kindIs "map" $table -}}
{{- "\n" }}[{{ $section }}]{{ "\n" -}}
{{- range $name, $value := $table }}{{ toJson $name }} = {{ toJson $value }}{{ "\n" }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Its ConfigMap, with any `files`, and an account that has no rights and no token. */}}
{{- define "coordinator.belongings" }}
---
apiVersion: v1
kind: ConfigMap
{{ include "coordinator.metadata" . }}
data:
  coordinator.toml: |
    {{- include "coordinator.toml" . | trim | nindent 4 }}
  {{- range $name, $content := .files }}
  {{ $name }}: |
    {{- merge (dict "version" 1) $content | toYaml | nindent 4 }}
  {{- end }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "coordinator.metadata" . }}
automountServiceAccountToken: false
{{- end -}}

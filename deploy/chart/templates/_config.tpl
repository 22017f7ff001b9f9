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
{{- if eq (empty $config.root_key) (not .root.Values.bootstrap.enabled) -}}
{{- fail "config.root_key is required, unless bootstrap.enabled is true, and must then be empty" -}}
{{- end -}}
{{- $_ := required "config.kafka.bootstrap is required" $config.kafka.bootstrap -}}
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

{{/* Its ConfigMap, with any `files`, and an account that has no token unless its pod asks. */}}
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

{{/* The name of the Secret in which the bootstrap keeps a part's key. */}}
{{- define "coordinator.keySecret" -}}
{{ include "coordinator.name" (dict "root" .root "name" (printf "%s-key" .name)) }}
{{- end -}}

{{/* A Secret with a certificate for the part's Service, which an upgrade keeps. Sets the part's `ca`. */}}
{{- define "coordinator.certificate" }}
{{- $own := dict "root" .root "name" (printf "%s-tls" .name) }}
{{- $data := (lookup "v1" "Secret" .root.Release.Namespace (include "coordinator.name" $own)).data }}
{{- $certificate := printf "%s.crt" .name }}
{{- if not $data }}
{{- $host := printf "%s.%s.svc" (include "coordinator.name" .) .root.Release.Namespace }}
{{- $ca := genCA "sandbox-coordinator" 3650 }}
{{- $made := genSignedCert .name nil (list $host) 3650 $ca }}
{{- $data = dict $certificate (b64enc $made.Cert) (printf "%s.key" .name) (b64enc $made.Key) (printf "%s-ca.crt" .name) (b64enc $ca.Cert) }}
{{- end }}
{{- $_ := set . "ca" (get $data (printf "%s-ca.crt" .name)) }}
{{- $_ := set . "tlsSecret" (include "coordinator.name" $own) }}
---
apiVersion: v1
kind: Secret
{{ include "coordinator.metadata" $own }}
data: {{ toJson $data }}
{{- end -}}

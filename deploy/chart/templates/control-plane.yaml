{{- $on := .Values.listenOn }}
{{- $parts := list
  (dict "name" "worker" "key" "cell" "args" (list "serve"))
  (dict "name" "api" "key" "api" "port" 8420 "args" (list "api" (printf "--listen=%s:8420" $on)))
  (dict "name" "usage" "hasNoKey" true "args" (list "usage" "serve"))
  (dict "name" "credentials" "port" 8443
    "files" (dict "credentials.yaml" .Values.credentials.settings)
    "args" (list "credentials" "serve" "--key=key.pem" "--providers=credentials.yaml" "--ca=." (printf "--listen=%s:8443" $on)))
}}
{{- range $part := $parts }}
{{- $_ := set (set (set $part "root" $) "role" $part.name) "spec" (get $.Values $part.name) }}
{{- range $part.spec.cells }}
{{- $_ := set $part "args" (append $part.args (printf "--cell=%s" .)) }}
{{- end }}
{{- if $part.spec.enabled }}
{{- if and $.Values.bootstrap.enabled $part.spec.tls }}
{{- include "coordinator.certificate" $part }}
{{- end }}
{{- include "coordinator.belongings" $part }}
{{- include "coordinator.deployment" $part }}
{{- end }}
{{- end }}

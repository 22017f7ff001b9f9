{{- range $pool, $given := .Values.pools }}
{{- $spec := mergeOverwrite (deepCopy $.Values.poolDefaults) $given }}
{{- $service := printf "%s.%s.svc:8443" (include "coordinator.name" (dict "root" $ "name" "credentials")) $.Release.Namespace }}
{{- $args := list "--name=$(POD_NAME)" "--domain=$(DOMAIN)" "--timeout=60"
  (printf "--pool=%s" $pool) (printf "--capacity=%d" (int $spec.capacity)) (printf "--drain=%d" (int $spec.drainSeconds))
}}
{{- $files := dict }}
{{- if $spec.supervisor }}
{{- $args = concat (list "replica" "sidecar" "--socket=/run/sidecar/socket") $args $spec.sidecarArgs }}
{{- else }}
{{- $credentials := dict "address" ($.Values.credentials.address | default $service) }}
{{- if and $.Values.bootstrap.enabled (not $.Values.credentials.publicKey) }}
{{- $args = append $args "--credentials-key=$(CREDENTIALS_KEY)" }}
{{- else }}
{{- $_ := set $credentials "key" (required "credentials.publicKey is required for a pool" $.Values.credentials.publicKey) }}
{{- end }}
{{- $files = dict "supervisor.yaml" (merge (deepCopy $spec.settings) (dict "credentials" $credentials)) }}
{{- $args = concat (list "supervisor" "--settings=supervisor.yaml") $args }}
{{- if $.Values.api.sandboxPorts }}
{{- $args = concat $args (list (printf "--listen=%s:7444" $.Values.listenOn) "--address=[$(POD_IP)]:7444") }}
{{- end }}
{{- end }}
{{- $part := dict "root" $ "name" (printf "pool-%s" $pool) "pool" $pool "role" "supervisor" "key" "enrolment" "spec" $spec "args" $args "files" $files }}
{{- if and $spec.supervisor $spec.autoscaling.enabled (not (has $spec.placement (list "node" "dedicated"))) }}
{{- fail (printf "pools.%s has its own supervisor, which lacks the proxy's metrics; set autoscaling.enabled to false" $pool) }}
{{- end }}
{{- if and $spec.sandboxes (ne $spec.placement "dedicated") }}
{{- fail (printf "pools.%s.sandboxes is only for the dedicated placement" $pool) }}
{{- end }}
{{- include "coordinator.belongings" $part }}

{{- if eq $spec.placement "node" }}
{{- include "coordinator.daemonset" (set $part "args" (append $args "--node=$(NODE_NAME)")) }}

{{- else if eq $spec.placement "dedicated" }}
{{- $_ := set $spec "replicas" (ternary 2 1 $spec.standby) }}
{{- range $spec.sandboxes }}
{{- /* A replacement cannot join until the old one drains, so that stops first. Kubernetes expands $( in arguments. */}}
{{- include "coordinator.deployment" (dict "root" $ "owner" $part "role" "supervisor" "spec" $spec "stopsFirst" true
  "name" (printf "%s-%s" $part.name (list .workspace .sandbox | toJson | sha256sum | trunc 10))
  "args" (concat $args (list (printf "--workspace=%s" .workspace | replace "$" "$$") (printf "--sandbox=%s" .sandbox | replace "$" "$$")))
) }}
{{- end }}

{{- else }}
{{- include "coordinator.deployment" (set $part "autoscaled" $spec.autoscaling.enabled) }}
{{- if $part.autoscaled }}{{ include "coordinator.autoscaler" $part }}{{ end }}
{{- end }}
{{- end }}

{{- with .Values.controller }}
{{- if .enabled }}
{{- $image := $.Values.image }}
{{- $tag := $image.tag | default $.Chart.AppVersion }}
{{- $args := list "controller" (printf "--listen=%s:9443" $.Values.listenOn) "--cert-file=controller.crt" "--key-file=controller.key"
  (printf "--image=%s:%s" $image.repository $tag)
  (printf "--bundle-image=%s" (.bundleImage | default (printf "%s-runtime:%s" $image.repository $tag)))
  (printf "--pull-policy=%s" $image.pullPolicy) (printf "--sidecar-resources=%s" (toJson .sidecarResources))
}}
{{- range $image.pullSecrets }}
{{- $args = append $args (printf "--pull-secret=%s" .name) }}
{{- end }}
{{- range prepend .peerNamespaces $.Release.Namespace }}
{{- $args = append $args (printf "--peer-namespace=%s" .) }}
{{- end }}
{{- range $name, $value := .spiffe }}
{{- if $value }}
{{- $args = append $args (printf "--spiffe-%s=%s" $name $value) }}
{{- end }}
{{- end }}
{{- $part := dict "root" $ "name" "controller" "role" "controller" "key" "authority" "port" 9443 "spec" . "args" $args }}
{{- $name := include "coordinator.name" $part }}
{{- include "coordinator.certificate" $part }}
{{- include "coordinator.belongings" $part }}
{{- include "coordinator.deployment" $part }}
{{- /* These names are fixed, so that a second controller cannot be installed in one cluster. */}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sandbox-coordinator-controller}
rules:
  - {apiGroups: [""], resources: [namespaces, pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [get, list, watch, patch]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch, create]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [update], resourceNames: [sandbox-coordinator]}
  - {apiGroups: [sandbox-coordinator.dev], resources: [sandboxpolicies], verbs: [get, list, watch]}
  - {apiGroups: [sandbox-coordinator.dev], resources: [sandboxpolicies/status], verbs: [patch]}
  - {apiGroups: [sandbox-coordinator.dev], resources: [sandboxsessions], verbs: [list, watch, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sandbox-coordinator-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sandbox-coordinator-controller}
subjects: [{kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ quote $.Release.Namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sandbox-coordinator-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - {apiGroups: [sandbox-coordinator.dev], resources: [sandboxpolicies, sandboxsessions], verbs: [get, list, watch]}
{{- $label := "sandbox-coordinator/runtime" }}
{{- $has := dict }}
{{- $lacks := dict }}
{{- range list "runtime" "sandbox" "workspace" }}
{{- $key := printf "sandbox-coordinator/%s" . }}
{{- $_ := set $has . (dict "key" $key "operator" "Exists") }}
{{- $_ := set $lacks . (dict "key" $key "operator" "DoesNotExist") }}
{{- end }}
{{- $pods := dict "path" "/pods"
  "rule" (dict "apiGroups" (list "") "apiVersions" (list "v1") "resources" (list "pods") "operations" (list "CREATE"))
  "condition" "has(object.metadata.ownerReferences) && object.metadata.ownerReferences.exists(o, o.kind == 'Sandbox' && o.apiVersion.startsWith('agents.x-k8s.io/'))"
}}
{{- $sandboxes := dict "path" "/sandboxes" "objects" (list $has.runtime)
  "rule" (dict "apiGroups" (list "agents.x-k8s.io") "apiVersions" (list "v1beta1") "resources" (list "sandboxes") "operations" (list "CREATE" "UPDATE"))
  "condition" (printf "object.metadata.?labels[?'%[1]s'].hasValue() && object.metadata.labels['%[1]s'] != object.spec.podTemplate.?metadata.?labels[?'%[1]s'].orValue('-')" $label)
}}
{{- $labelled := dict "path" "/labelled-pods"
  "rule" (dict "apiGroups" (list "") "apiVersions" (list "v1") "resources" (list "pods" "pods/status") "operations" (list "CREATE" "UPDATE"))
  "condition" "oldObject == null || ['role', 'workspace', 'sandbox'].exists(n, object.metadata.?labels[?'sandbox-coordinator/' + n].orValue('-') != oldObject.metadata.?labels[?'sandbox-coordinator/' + n].orValue('-'))"
}}
{{- range $kind, $hooks := dict
  "Mutating" (dict
    "pods-by-namespace" (merge (dict "namespaces" (list $has.runtime)) $pods)
    "pods-by-label" (merge (dict "namespaces" (list $lacks.runtime) "objects" (list $has.runtime)) $pods)
    "sandboxes" $sandboxes)
  "Validating" (dict
    "pods-of-a-sandbox" (merge (dict "objects" (list $has.sandbox)) $labelled)
    "pods-of-a-workspace" (merge (dict "objects" (list $lacks.sandbox $has.workspace)) $labelled))
}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}WebhookConfiguration
metadata: {name: sandbox-coordinator}
webhooks:
  {{- range $hook, $for := $hooks }}
  - name: {{ $hook }}.sandbox-coordinator.dev
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: NoneOnDryRun
    clientConfig:
      caBundle: {{ $part.ca }}
      service: {namespace: {{ quote $.Release.Namespace }}, name: {{ quote $name }}, port: 9443, path: {{ $for.path }}}
    rules: [{{ toJson $for.rule }}]
    namespaceSelector: {matchExpressions: {{ $for.namespaces | default list | toJson }}}
    objectSelector: {matchExpressions: {{ $for.objects | default list | toJson }}}
    matchConditions: [{name: applies, expression: {{ toJson $for.condition }}}]
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

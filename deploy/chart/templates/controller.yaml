{{- with .Values.controller }}
{{- if .enabled }}
{{- $image := $.Values.image }}
{{- $tag := $image.tag | default $.Chart.AppVersion }}
{{- $args := list "controller" (printf "--listen=%s:9443" $.Values.listenOn) "--cert-file=controller.crt" "--key-file=controller.key"
  (printf "--image=%s:%s" $image.repository $tag)
  (printf "--bundle-image=%s" (.bundleImage | default (printf "%s-runtime:%s" $image.repository $tag)))
}}
{{- range prepend .peerNamespaces $.Release.Namespace }}
{{- $args = append $args (printf "--peer-namespace=%s" .) }}
{{- end }}
{{- if .spiffe.audience }}
{{- range $name, $value := .spiffe }}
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: sandbox-coordinator}
webhooks:
  {{- $label := "sandbox-coordinator/runtime" }}
  {{- $has := dict "matchExpressions" (list (dict "key" $label "operator" "Exists")) }}
  {{- $lacks := dict "matchExpressions" (list (dict "key" $label "operator" "DoesNotExist")) }}
  {{- $pods := dict "path" "/pods"
    "rule" (dict "apiGroups" (list "") "apiVersions" (list "v1") "resources" (list "pods") "operations" (list "CREATE"))
    "condition" "has(object.metadata.ownerReferences) && object.metadata.ownerReferences.exists(o, o.kind == 'Sandbox' && o.apiVersion.startsWith('agents.x-k8s.io/'))"
  }}
  {{- $sandboxes := dict "path" "/sandboxes" "objects" $has
    "rule" (dict "apiGroups" (list "agents.x-k8s.io") "apiVersions" (list "v1beta1") "resources" (list "sandboxes") "operations" (list "CREATE" "UPDATE"))
    "condition" (printf "object.metadata.?labels[?'%[1]s'].hasValue() && object.metadata.labels['%[1]s'] != object.spec.podTemplate.?metadata.?labels[?'%[1]s'].orValue('-')" $label)
  }}
  {{- range $hook, $for := dict
    "pods-by-namespace" (merge (dict "namespaces" $has) $pods)
    "pods-by-label" (merge (dict "namespaces" $lacks "objects" $has) $pods)
    "sandboxes" $sandboxes
  }}
  - name: {{ $hook }}.sandbox-coordinator.dev
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: NoneOnDryRun
    clientConfig:
      caBundle: {{ $part.ca }}
      service: {namespace: {{ quote $.Release.Namespace }}, name: {{ quote $name }}, port: 9443, path: {{ $for.path }}}
    rules: [{{ toJson $for.rule }}]
    namespaceSelector: {{ $for.namespaces | default dict | toJson }}
    objectSelector: {{ $for.objects | default dict | toJson }}
    matchConditions: [{name: applies, expression: {{ toJson $for.condition }}}]
  {{- end }}
{{- end }}
{{- end }}

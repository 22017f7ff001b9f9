{{- if .Values.controller.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxpolicies.sandbox-coordinator.dev
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: sandbox-coordinator.dev
  scope: Namespaced
  names: {kind: SandboxPolicy, singular: sandboxpolicy, plural: sandboxpolicies}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Valid, type: string, jsonPath: ".status.conditions[0].status"}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: ".status.conditions[0].message"}
      schema:
        openAPIV3Schema:
          type: object
          description: What a sandbox may do. A Sandbox names one in the label sandbox.users.io/policy.
          required: [spec]
          properties:
            spec:
              type: object
              description: An OpenShell policy.
              x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              properties:
                conditions:
                  type: array
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer}
                      lastTransitionTime: {type: string, format: date-time}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxsessions.sandbox-coordinator.dev
spec:
  group: sandbox-coordinator.dev
  scope: Namespaced
  names: {kind: SandboxSession, singular: sandboxsession, plural: sandboxsessions}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Owner, type: string, jsonPath: .status.owner}
        - {name: Epoch, type: integer, jsonPath: .status.epoch}
        - {name: Reason, type: string, jsonPath: .status.reason}
        - {name: Message, type: string, jsonPath: .status.message}
        - {name: Workspace, type: string, jsonPath: .status.workspace, priority: 1}
        - {name: Sandbox, type: string, jsonPath: .status.sandbox, priority: 1}
      schema:
        openAPIV3Schema:
          type: object
          description: What the cell's log says of the Sandbox of the same name. Changing it has no effect.
          properties:
            status:
              type: object
              properties:
                phase: {type: string}
                owner: {type: string}
                epoch: {type: integer}
                reason: {type: string}
                message: {type: string}
                workspace: {type: string, description: The namespace's UID.}
                sandbox: {type: string, description: The Sandbox's UID.}
                generation: {type: string, description: The UID of the pod with which this run began.}
                policyRevision: {type: integer, description: The last that an owner has acknowledged.}
                version: {type: integer}
{{- end }}

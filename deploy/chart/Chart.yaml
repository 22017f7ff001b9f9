apiVersion: v2
name: sandbox-coordinator
description: Workers, the HTTP API, the credential service, supervisor pools and the Kubernetes controller for one cell
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"

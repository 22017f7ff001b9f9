version: 1
credentials:
  address: credentials.internal:8443
  key: ed25519:iojj3XQJ8ZX9UtstPLpdcspnCb8dlBIb83SIAbQPb1w
ignore_binaries: false
aliases: {registry.internal: 10.0.0.7}
deny: [10.96.0.0/12, "**.corp.example", "vault.example:8200"]
upstream_roots: corporate-roots.pem
decision_log: decisions.jsonl
idle_seconds: 600
limits:
  sandbox: {connections: 64}
  workspace: {connections: 1024}

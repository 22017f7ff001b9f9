version: 1
life_seconds: 60
spiffe:
  trust_bundle: spiffe-bundle.json
  id: spiffe://example.org/{workspace}/{sandbox}
  audience: https://sts.example.com
providers:
  github:
    workspace: acme
    sandboxes: ["build-*"]
    key: GITHUB_TOKEN
    endpoints: [{host: api.github.com, port: 443, path: /repos/acme/**}]
    file: secrets/{workspace}/{sandbox}
  billing:
    workspace: acme
    sandboxes: ["*"]
    key: BILLING_TOKEN
    endpoints: [{host: billing.example.com}]
    exchange: {url: "https://sts.example.com/token", audience: billing, scope: read}

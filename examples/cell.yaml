# Every key here is a public test key. Make your own with `coordinator key generate FILE`.
version: 1

authorities:
  gateway-east:
    group: east
    http: true
    keys:
      - ed25519:1UIH2hlJd9z0atv-wrwudbUtWopCGE_t_cAAJPDj6No
  broker:
    keys:
      - ed25519:URw0oaLLUh3xa7JGuN6OeZfOI1x-drIqPXUDokgZ3Yo

pools:
  acme:
    placement: workspace
    failure_budget: 1
    when_short: refuse
    enrolment_keys:
      - ed25519:Md6-VdN8cidosTcTHKpghwgLLgtguUvXhdFFdc-kmLw
  acme-dedicated:
    placement: dedicated
    standby: true
    enrolment_keys:
      - ed25519:U0cJYlWKbgg5AirmXGsnI7MncuXAxfR3bLjmo-ELovM
  nodes:
    placement: node
    remote_fallback: true
    enrolment_keys:
      - ed25519:MfMyLUkj02xBwQm9sAmRkxh77ZmUIJbkkmokx379DS8
  east:
    placement: gateway-group
    group: east
    outage_grace_ms: 60000
    enrolment_keys:
      - ed25519:ZMMIFf8m1cSv-OESdKOO1t0FUwSdpMEDcqlXW3p3aQk
  everyone:
    placement: broker
    broker: broker
    accept_cross_workspace: true
    rebalance_per_minute: 30
    enrolment_keys:
      - ed25519:HioTfH_iJ5-dfwZEAwoOnAtF94Hc5xrkUZwPQ4QDFlQ

workspaces:
  acme:
    authority: gateway-east
    namespace_uid: 5f0c1f0e-8a52-4d0b-9c57-3d1a7b6e2c11
    pool: acme
  007:
    authority: broker
    namespace_uid: 0b9d3c44-6f1e-4a7a-b2a8-91c5e07d4f36
    pool: everyone
    quota:
      sandboxes: 10000
      sessions: 2000
      commands_per_second: 200

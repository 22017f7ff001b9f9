# Nobody holds these keys. Make your own with `coordinator key generate FILE`.
version: 1

authorities:
  gateway-east:
    group: east
    http: true
    keys:
      - ed25519:RcKC0OjJPLGZjC-kX2ibYJrvEanQ0kc_-4SE8J-1CEs
  broker:
    keys:
      - ed25519:SdBLatcgCfog4_L99VxQYEGBWwumZD7iK-l2x7dyzVs

pools:
  acme:
    placement: workspace
    failure_budget: 1
    when_short: refuse
    enrolment_keys:
      - ed25519:okaqO7mnRyLH9aOS4IFgXVFhfQucaVdKt-ssG81afOs
  acme-dedicated:
    placement: dedicated
    standby: true
    enrolment_keys:
      - ed25519:kHxrgYIlEKVhul_pH14C4XDj7wl3gM1Ra6MW9-4nQRk
  nodes:
    placement: node
    remote_fallback: true
    enrolment_keys:
      - ed25519:dpIFYyZYCotxT26lohqsg3Zzpq80w0702Z49mhkP4gA
  east:
    placement: gateway-group
    group: east
    outage_grace_ms: 60000
    enrolment_keys:
      - ed25519:8XAlQ83aUVJ75SH09-L8yC5iH37eMGoH1GsoNBbdB0I
  everyone:
    placement: broker
    broker: broker
    accept_cross_workspace: true
    rebalance_per_minute: 30
    enrolment_keys:
      - ed25519:RYJnTP55O23altEk9316BzWBFRiv9lNZ3MUhCHCNxag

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

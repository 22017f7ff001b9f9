# Prometheus rules. Only a cell's leader reports its gauges, and the times suit the default lease.
groups:
  - name: sandbox-coordinator
    rules:
      - alert: CoordinatorCellHasNoLeader
        expr: max by (cell) (max_over_time(coordinator_leading[1d])) unless on (cell) coordinator_leading
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Cell {{ $labels.cell }} has no leader, so its sessions are frozen.
          description: Run `coordinator doctor`. Kafka or the workers are away, or the cell has halted.
      - alert: CoordinatorHasNoLeaderAtAll
        expr: absent(coordinator_leading)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker reports that it leads a cell.
          description: Run `coordinator doctor`, and check that the workers are scraped.
      - alert: CoordinatorRecoveryFailed
        # A counter has no series until its first count, which increase() alone would miss.
        expr: >-
          sum by (cell) (
            increase(coordinator_recoveries_total{outcome="failed"}[10m]) > 0
            or coordinator_recoveries_total{outcome="failed"} unless coordinator_recoveries_total offset 10m
          )
        labels: {severity: critical}
        annotations:
          summary: Sandboxes of cell {{ $labels.cell }} found no new owner in time, and have stopped.
          description: Add replicas, then restart what `coordinator sandbox list --phase stopped` shows.
      - alert: CoordinatorPoolDegraded
        expr: coordinator_pool_degraded == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} cannot cover its failure budget.
          description: Add replicas, or suspend sandboxes.
      - alert: CoordinatorPoolNearlyFull
        # A pool with a replica for each sandbox is a dedicated one, and is meant to be full.
        expr: >-
          coordinator_pool_saturation > 0.85 unless on (cell, pool)
          coordinator_pool_replicas >= on (cell, pool) coordinator_pool_sandboxes{phase="active"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} is {{ $value | humanizePercentage }} full.
          description: Add replicas.
      - alert: CoordinatorLaneIsBehind
        expr: coordinator_lane_lag > 1000
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.lane }} lane of cell {{ $labels.cell }} is {{ $value }} records behind.
          description: Give busy workspaces a commands_per_second quota, or add a cell.
      - alert: CoordinatorRedisIsBehind
        expr: coordinator_projection_lag > 20
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Redis is not being written for cell {{ $labels.cell }}, so lookups are stale or fail.
          description: Follow the runbook for the loss of Redis.
      - alert: CoordinatorRevocationsAreSlow
        expr: histogram_quantile(0.9, sum by (cell, le) (rate(coordinator_revocation_lag_seconds_bucket[10m]))) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Revocations in cell {{ $labels.cell }} are waiting for leases to run out.
          description: Look for silent replicas in `coordinator replica list`.
      - alert: CoordinatorRefusesSenders
        expr: sum by (cell, reason) (rate(coordinator_refusals_total{reason=~"bad_signature|unknown_key|key_revoked|out_of_scope"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Cell {{ $labels.cell }} keeps refusing messages as {{ $labels.reason }}.
          description: A client has an old key, or someone else can write to Kafka. See `coordinator audit events --kind refused`.

# Prometheus alerting rules for kvgrid. prometheus.yml loads them. The thresholds are starting points.
groups:
  - name: kvgrid
    rules:
      # Only a gateway's own gauges show that it runs: Ray keeps exporting the counters of one that has ended.
      - alert: KvgridNoGateway
        expr: |
          (
            group by (application) (ray_kvgrid_shard_problems)
              or group by (application) (last_over_time(ray_kvgrid_index_up[30m]))
          ) unless on (application) ray_kvgrid_index_up
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            No gateway of {{ $labels.application }} is reporting, so its requests fail. Run `serve status`, and check
            that Prometheus reaches the nodes. If you deleted the application, this ends after 30 minutes.

      # A model that may scale to zero is left out.
      - alert: KvgridNoReplica
        expr: |
          max by (application, model) (ray_kvgrid_replicas) == 0
            unless on (application, model) ray_kvgrid_min_replicas == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            No replica of {{ $labels.model }} is running. Run `serve status` to see whether it lacks resources or
            fails to start, and read its log.

      # A tenant that exceeds its own limit is no fault of the server's, so those refusals are taken off.
      - alert: KvgridRefusingRequests
        expr: |
          (
            sum by (application, status) (rate(ray_kvgrid_answers_total{status="429"}[5m]))
              - on (application) group_left sum by (application) (rate(ray_kvgrid_rate_limited_total[5m]))
            or sum by (application, status) (rate(ray_kvgrid_answers_total{status=~"429|503"}[5m]))
          ) / on (application) group_left sum by (application) (rate(ray_kvgrid_answers_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests get {{ $labels.status }}.
            {{ if eq $labels.status "429" }}Add replicas, or raise limits.queued_requests.{{ else }}Run
            `kvgrid status` to find the replicas that are down.{{ end }}

      - alert: KvgridIndexDown
        expr: min by (application) (ray_kvgrid_index_up) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            A gateway cannot read the index, so it does not learn where new chunks lie. Check that Redis is running
            and that the nodes can reach it.

      - alert: KvgridIndexLag
        expr: max by (application) (ray_kvgrid_index_lag_seconds) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Index updates arrive {{ $value | humanizeDuration }} late. Check the load on Redis and the gateways, and
            that the nodes' clocks agree.

      # A rolling update to other weights splits the pool while it lasts.
      - alert: KvgridPoolSplit
        expr: max by (application, model) (ray_kvgrid_pool_split) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The replicas of {{ $labels.model }} have different namespaces, and miss each other's chunks. Run
            `kvgrid status` to see which file or setting differs.

      - alert: KvgridShardProblems
        expr: max by (application, node) (ray_kvgrid_shard_problems) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            The shard on node {{ $labels.node }} has trouble with a drive, a link or the index. Run `kvgrid status`
            to see which.

      # A restarted node has a new id and keeps its shard's; a restarted shard with no disk has it the other way round.
      - alert: KvgridShardGone
        expr: |
          group by (application, node, shard) (last_over_time(ray_kvgrid_shard_problems[30m]))
            unless on (application, node) ray_kvgrid_shard_problems
            unless on (application, shard) ray_kvgrid_shard_problems
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            The shard on node {{ $labels.node }} has stopped reporting. Bring the node back to regain its chunks.
            If you removed it, this ends after 30 minutes.

      - alert: KvgridCorruptChunks
        expr: sum by (application, node) (increase(ray_kvgrid_corrupt_chunks_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Chunks failed their checksum on node {{ $labels.node }}, and were not used. Check its drives and links,
            and move off a bad drive with `kvgrid cache drain {{ $labels.node }}`.

      - alert: KvgridDroppedWrites
        expr: sum by (application, node) (rate(ray_kvgrid_dropped_writes_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Chunks from node {{ $labels.node }} keep reaching no disk. Check cache.daily_writes and the tenants' quotas,
            then look for a slow or failing drive or link with `kvgrid status`.

      - alert: KvgridQuarantinedSlots
        expr: max by (application, node) (ray_kvgrid_quarantined_slots) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            An engine on node {{ $labels.node }} has held {{ $value }} DRAM slots for over five minutes. Restart the
            replica that hangs there to free them.

      - alert: KvgridAvoidableMisses
        expr: |
          sum by (application, model, reason) (
            rate(ray_kvgrid_missed_tokens_total{reason=~"deadline|shard_unavailable"}[5m])
          ) / on (application, model) group_left () (
            sum by (application, model) (rate(ray_kvgrid_cached_tokens_total[5m]))
            + sum by (application, model) (rate(ray_kvgrid_missed_tokens_total[5m]))
          ) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the prompt tokens of {{ $labels.model }} miss by {{ $labels.reason }}.
            {{ if eq $labels.reason "deadline" }}Look for a slow drive or link, or raise
            cache.restore_deadline_s.{{ else }}Run `kvgrid status` to find the shard that does not answer.{{ end }}

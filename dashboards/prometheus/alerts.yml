# Laggard's alerts. Point each runbook_url at where your team keeps the manual.
# The detector has already waited for evidence of a straggler or a hang, so those need no `for`.
# `max by` makes one alert of what several replicas of the analyzer say.
groups:
  - name: laggard-jobs
    rules:
      - alert: LaggardStraggler
        expr: max by (cluster, job_id, host, instance_id) (laggard_suspect_job_slowdown_ratio)
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} slows job {{ $labels.job_id }} by {{ $value | humanizePercentage }}."
          runbook_url: docs/runbook.md#a-few-suspects

      # Congestion and slow storage often pass, so this waits for one of the detector's windows. The verdict is
      # in the value: as a label, it would restart the wait whenever a job flips between the two.
      - alert: LaggardWidespreadSlowdown
        expr: |
          max by (cluster, job_id) (
            laggard_job_verdict{verdict="widespread"} or 2 * laggard_job_verdict{verdict="network"}
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_id }} has a {{ if eq $value 2.0 }}network{{ else }}widespread{{ end }} slowdown.
            Replace no host.
          runbook_url: docs/runbook.md#many-suspects

      - alert: LaggardJobHung
        expr: max by (cluster, job_id) (laggard_job_verdict{verdict="hung"}) == 1
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.job_id }} is alive and its collectives do not advance."
          runbook_url: docs/runbook.md#a-hung-job

  - name: laggard-itself
    rules:
      - alert: LaggardDetectorNotRunning
        expr: absent(laggard_detecting == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No analyzer is judging jobs, so a straggler would go unseen.
          runbook_url: docs/runbook.md#the-detector-is-not-running

      - alert: LaggardAgentsSilent
        expr: count by (cluster) (max by (cluster, host) (laggard_host_up) == 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Hosts that have stopped reporting: {{ $value }}."
          runbook_url: docs/runbook.md#agents-are-blind

      - alert: LaggardAgentsBlind
        expr: |
          count by (cluster, source, reason) (
            max by (cluster, host, source, reason) (
              laggard_agent_missing{signal="all", reason!~"starting|unsupported|no_device"}
            )
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Hosts that cannot read {{ $labels.source }} ({{ $labels.reason }}): {{ $value }}."
          runbook_url: docs/runbook.md#agents-are-blind

      - alert: LaggardPrometheusUnread
        expr: min(laggard_prometheus_up) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The analyzer cannot read dcgm-exporter's metrics, so hosts without an agent are not seen.
          runbook_url: docs/runbook.md#prometheus-cannot-be-read

      - alert: LaggardBatchesRefused
        expr: sum by (reason) (rate(laggard_ingest_refused_batches_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The analyzer keeps refusing agents' batches as {{ $labels.reason }}."
          runbook_url: docs/runbook.md#batches-are-refused

      - alert: LaggardReportFailed
        expr: max(laggard_case_reports{status="failed"}) > 0
        labels:
          severity: warning
        annotations:
          summary: "Faulty-host reports that have failed: {{ $value }}."
          runbook_url: docs/runbook.md#a-report-failed

      - alert: LaggardAutomationStopped
        expr: max(laggard_breakers_tripped + laggard_cases_stuck + (1 - laggard_store_up)) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A breaker has tripped, a step of a case was given up, or the store cannot be used.
          runbook_url: docs/runbook.md#automation-has-stopped

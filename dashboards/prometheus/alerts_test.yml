# promtool test rules alerts_test.yml
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - name: two replicas raise one alert for a suspect, which ends with it
    interval: 1m
    input_series:
      - series: laggard_suspect_job_slowdown_ratio{instance="a",cluster="c",job_id="7",host="n5",instance_id="55",cause="gpu"}
        values: _ 0.12 stale
      - series: laggard_suspect_job_slowdown_ratio{instance="b",cluster="c",job_id="7",host="n5",instance_id="55",cause="compute"}
        values: _ 0.11 stale
    alert_rule_test:
      - {alertname: LaggardStraggler, eval_time: 0m}
      - alertname: LaggardStraggler
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: c, job_id: "7", host: n5, instance_id: "55"}
            exp_annotations:
              summary: n5 slows job 7 by 12%.
              runbook_url: docs/runbook.md#a-few-suspects
      - {alertname: LaggardStraggler, eval_time: 2m}

  - name: a hang raises its alert at once, and the job's own shape none
    interval: 1m
    input_series:
      - {series: 'laggard_job_verdict{cluster="c",job_id="7",verdict="workload"}', values: 1x11 0}
      - {series: 'laggard_job_verdict{cluster="c",job_id="7",verdict="widespread"}', values: 0x12}
      - {series: 'laggard_job_verdict{cluster="c",job_id="7",verdict="hung"}', values: 0x11 1}
    alert_rule_test:
      - {alertname: LaggardWidespreadSlowdown, eval_time: 11m}
      - {alertname: LaggardJobHung, eval_time: 11m}
      - alertname: LaggardJobHung
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: c, job_id: "7"}
            exp_annotations:
              summary: Job 7 is alive and its collectives do not advance.
              runbook_url: docs/runbook.md#a-hung-job

  - name: slowdowns shorter than ten minutes raise no alert, and do not add up
    interval: 1m
    input_series:
      - {series: 'laggard_job_verdict{cluster="c",job_id="7",verdict="widespread"}', values: 1x8 0 0x8}
      - {series: 'laggard_job_verdict{cluster="c",job_id="7",verdict="network"}', values: 0x8 0 1x8}
    alert_rule_test:
      - {alertname: LaggardWidespreadSlowdown, eval_time: 8m}
      - {alertname: LaggardWidespreadSlowdown, eval_time: 18m}

  - name: a job that flips between widespread and network raises one alert, which outlasts the flips
    interval: 1m
    input_series:
      - {series: 'laggard_job_verdict{cluster="c",job_id="7",verdict="widespread"}', values: 1x3 0x3 1x2 0 0}
      - {series: 'laggard_job_verdict{cluster="c",job_id="7",verdict="network"}', values: 0x3 1x3 0x2 1 0}
    alert_rule_test:
      - {alertname: LaggardWidespreadSlowdown, eval_time: 9m}
      - alertname: LaggardWidespreadSlowdown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: c, job_id: "7"}
            exp_annotations:
              summary: Job 7 has a widespread slowdown. Replace no host.
              runbook_url: docs/runbook.md#many-suspects
      - alertname: LaggardWidespreadSlowdown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: c, job_id: "7"}
            exp_annotations:
              summary: Job 7 has a network slowdown. Replace no host.
              runbook_url: docs/runbook.md#many-suspects
      - {alertname: LaggardWidespreadSlowdown, eval_time: 12m}

  - name: the detector is down once one replica has gone and the other is stuck
    interval: 1m
    input_series:
      - {series: 'laggard_detecting{instance="a"}', values: 1 stale}
      - {series: 'laggard_detecting{instance="b"}', values: 1 1 1 1 1 0 0 0}
    alert_rule_test:
      - {alertname: LaggardDetectorNotRunning, eval_time: 6m}
      - alertname: LaggardDetectorNotRunning
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No analyzer is judging jobs, so a straggler would go unseen.
              runbook_url: docs/runbook.md#the-detector-is-not-running

  - name: silent and blind hosts are counted in one alert each
    interval: 1m
    input_series:
      - {series: 'laggard_host_up{cluster="c",host="n1"}', values: 0x6}
      - {series: 'laggard_host_up{cluster="c",host="n2"}', values: 0x6}
      - {series: 'laggard_host_up{cluster="c",host="n3"}', values: 1x6}
      - {series: 'laggard_agent_missing{cluster="c",host="n3",source="gpu",device="0",signal="all",reason="hung"}', values: 1x6}
      - {series: 'laggard_agent_missing{cluster="c",host="n3",source="gpu",device="1",signal="all",reason="hung"}', values: 1x6}
      - {series: 'laggard_agent_missing{cluster="c",host="n3",source="cpu",signal="all",reason="unsupported"}', values: 1x6}
      - {series: 'laggard_agent_missing{cluster="c",host="n3",source="port",signal="port_errors_total",reason="saturated"}', values: 1x6}
    alert_rule_test:
      - {alertname: LaggardAgentsSilent, eval_time: 4m}
      - alertname: LaggardAgentsSilent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: c}
            exp_annotations:
              summary: "Hosts that have stopped reporting: 2."
              runbook_url: docs/runbook.md#agents-are-blind
      - {alertname: LaggardAgentsBlind, eval_time: 4m}
      - alertname: LaggardAgentsBlind
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: c, source: gpu, reason: hung}
            exp_annotations:
              summary: "Hosts that cannot read gpu (hung): 1."
              runbook_url: docs/runbook.md#agents-are-blind

  - name: a Prometheus that cannot be read for five minutes raises an alert
    interval: 1m
    input_series:
      - {series: laggard_prometheus_up, values: 1 0x6}
    alert_rule_test:
      - {alertname: LaggardPrometheusUnread, eval_time: 5m}
      - alertname: LaggardPrometheusUnread
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The analyzer cannot read dcgm-exporter's metrics, so hosts without an agent are not seen.
              runbook_url: docs/runbook.md#prometheus-cannot-be-read

  - name: lasting refusals raise an alert, and one burst does not
    interval: 1m
    input_series:
      - {series: 'laggard_ingest_refused_batches_total{reason="unauthorized"}', values: 0+12x12}
      - {series: 'laggard_ingest_refused_batches_total{reason="overloaded"}', values: 0 500x11}
    alert_rule_test:
      - alertname: LaggardBatchesRefused
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, reason: unauthorized}
            exp_annotations:
              summary: The analyzer keeps refusing agents' batches as unauthorized.
              runbook_url: docs/runbook.md#batches-are-refused

  - name: a failed report and a broken store each raise an alert
    interval: 1m
    input_series:
      - {series: 'laggard_case_reports{status="done"}', values: 1x3}
      - {series: 'laggard_case_reports{status="failed"}', values: 0 1}
      - {series: laggard_breakers_tripped, values: 0x3}
      - {series: laggard_cases_stuck, values: 0x3}
      - {series: laggard_store_up, values: 1 0 0 0}
    alert_rule_test:
      - {alertname: LaggardReportFailed, eval_time: 0m}
      - alertname: LaggardReportFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Faulty-host reports that have failed: 1."
              runbook_url: docs/runbook.md#a-report-failed
      - {alertname: LaggardAutomationStopped, eval_time: 2m}
      - alertname: LaggardAutomationStopped
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A breaker has tripped, a step of a case was given up, or the store cannot be used.
              runbook_url: docs/runbook.md#automation-has-stopped

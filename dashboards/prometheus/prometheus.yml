# Scrapes one analyzer, and every agent that reports to it. Where readers need a token, give the
# first job and http_sd_configs `authorization: {credentials_file: FILE}`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [127.0.0.1:9093]

scrape_configs:
  - job_name: laggard
    static_configs:
      - targets: [127.0.0.1:9470]

  - job_name: laggard-agents
    http_sd_configs:
      - url: http://127.0.0.1:9470/api/v1/targets
        refresh_interval: 15s

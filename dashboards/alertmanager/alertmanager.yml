# Sends every alert to Slack, and critical ones to PagerDuty too. Set your addresses in addresses.tmpl.
# Alertmanager's own templates pass names on unescaped, so keep each field below on a laggard.* template.
templates:
  - addresses.tmpl
  - laggard.tmpl

route:
  receiver: laggard-slack
  # One message for all the suspects of a job, and one incident for each hung job.
  group_by: [alertname, cluster, job_id]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 4h
  routes:
    - matchers: [severity="critical"]
      receiver: laggard-pagerduty
      continue: true
    - receiver: laggard-slack

receivers:
  - name: laggard-slack
    slack_configs:
      - api_url_file: /etc/prometheus/secrets/slack-webhook-url
        send_resolved: true
        link_names: false
        mrkdwn_in: [text]
        color: '{{ template "laggard.slack.color" . }}'
        title: '{{ template "laggard.slack.title" . }}'
        title_link: '{{ template "laggard.page.group" . }}'
        fallback: '{{ template "laggard.headline" . }}'
        text: '{{ template "laggard.slack.text" . }}'

  - name: laggard-pagerduty
    pagerduty_configs:
      - routing_key_file: /etc/prometheus/secrets/pagerduty-routing-key
        url: https://events.pagerduty.com/v2/enqueue
        send_resolved: true
        severity: critical
        description: '{{ template "laggard.headline" . }}'
        source: '{{ template "laggard.text" (or .CommonLabels.host .CommonLabels.cluster "laggard") }}'
        component: '{{ template "laggard.text" .CommonLabels.job_id }}'
        group: '{{ template "laggard.text" .CommonLabels.cluster }}'
        class: '{{ template "laggard.text" .CommonLabels.alertname }}'
        client: Laggard
        client_url: '{{ template "laggard.page.group" . }}'
        links:
          - {text: Laggard, href: '{{ template "laggard.page.group" . }}'}
          - {text: Runbook, href: '{{ template "laggard.runbook" . }}'}
        # Left out, these two would be filled with every label and annotation as it is.
        details:
          firing: '{{ template "laggard.pagerduty.list" .Alerts.Firing }}'
          resolved: '{{ template "laggard.pagerduty.list" .Alerts.Resolved }}'

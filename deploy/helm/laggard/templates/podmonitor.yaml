{{- if .Values.podMonitors.enabled }}
{{- $name := include "laggard.name" . }}
{{- $values := .Values.podMonitors }}
{{- if .Values.analyzer.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "laggard.metadata" (dict "root" . "labels" $values.labels) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: http
      {{- with $values.interval }}
      interval: {{ . }}
      {{- end }}
      authorization:
        credentials: {name: {{ include "laggard.tokensSecret" . }}, key: reader}
      {{- if .Values.tls.enabled }}
      scheme: https
      tlsConfig:
        serverName: {{ include "laggard.host" . }}
        ca:
          configMap: {name: {{ $name }}-ca, key: ca.crt}
      {{- end }}
{{- end }}
{{- if .Values.agent.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "laggard.metadata" (dict "root" . "suffix" "-agent" "labels" $values.labels) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}-agent}
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      {{- with $values.interval }}
      interval: {{ . }}
      {{- end }}
      # The dashboards select by it. It must equal the agents' --cluster.
      relabelings: [{targetLabel: cluster, replacement: {{ toYaml .Values.cluster }}}]
{{- end }}
{{- end }}

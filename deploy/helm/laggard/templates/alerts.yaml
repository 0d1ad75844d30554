{{- if .Values.alerts.enabled }}
{{- $file := .Files.Get "files/alerts.yml" | fromYaml }}
{{- $groups := list }}
{{- $unknown := .Values.alerts.disabled | default list }}
{{- range $group := required "files/alerts.yml must be a link to dashboards/prometheus/alerts.yml" $file.groups }}
  {{- $rules := list }}
  {{- range $rule := $group.rules }}
    {{- $unknown = without $unknown $rule.alert }}
    {{- with $.Values.alerts.runbookUrl }}
      {{- $_ := replace "docs/runbook.md" . $rule.annotations.runbook_url | set $rule.annotations "runbook_url" }}
    {{- end }}
    {{- if not (has $rule.alert $.Values.alerts.disabled) }}{{ $rules = append $rules $rule }}{{ end }}
  {{- end }}
  {{- if $rules }}{{ $groups = set $group "rules" $rules | append $groups }}{{ end }}
{{- end }}
{{- with $unknown }}{{ printf "alerts.disabled names no alert of Laggard's: %s" (join ", " .) | fail }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "laggard.metadata" (dict "root" . "labels" .Values.alerts.labels) }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}

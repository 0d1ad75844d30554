{{- if .Values.dashboards.enabled }}
{{- $files := .Files.Glob "files/grafana/*.json" }}
{{- if not $files }}{{ fail "files/grafana must be a link to dashboards/grafana" }}{{ end }}
{{- range $path, $_ := $files }}
{{- $suffix := base $path | trimPrefix "laggard-" | trimSuffix ".json" | print "-dashboard-" }}
---
apiVersion: v1
kind: ConfigMap
{{ include "laggard.metadata" (merge (dict "root" $ "suffix" $suffix) (omit $.Values.dashboards "enabled")) }}
data:
  {{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}

{{- if .Values.analyzer.enabled }}
apiVersion: v1
kind: ConfigMap
{{ include "laggard.metadata" (dict "root" .) }}
data:
  laggard.toml: |
    {{- include "laggard.toml" . | nindent 4 }}
{{- end }}

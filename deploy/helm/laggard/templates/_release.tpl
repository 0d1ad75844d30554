{{/* What only a Helm release has. The plain manifests are made with another file in this one's place. */}}

{{- define "laggard.image" -}}
{{- with .Values.image -}}
{{- required "image.repository is not set: build deploy/Dockerfile, push the image, and name it there" .repository -}}
{{- if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end -}}
{{- end -}}
{{- end -}}

{{- define "laggard.releaseLabels" -}}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/part-of: laggard
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Pod annotations that restart a program when a file changes which it reads only at its start. */}}
{{- define "laggard.analyzerChecksums" -}}
checksum/config: {{ include "laggard.toml" . | sha256sum | quote }}
{{ include "laggard.agentChecksums" . }}
{{- end -}}

{{- define "laggard.agentChecksums" -}}
{{- with include "laggard.ca" . }}checksum/ca: {{ sha256sum . | quote }}{{ end -}}
{{- end -}}

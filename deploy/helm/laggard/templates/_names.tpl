{{/* Names and addresses. The release `laggard` in the namespace `laggard` gets those of deploy/kubernetes. */}}

{{/* Short enough for a suffix, and for the revision hash in a StatefulSet's pod labels. */}}
{{- define "laggard.name" -}}
{{- $name := contains "laggard" .Release.Name | ternary .Release.Name (printf "%s-laggard" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 46 | trimSuffix "-" -}}
{{- end -}}

{{/* For objects that have no namespace, so that releases of one name in two namespaces do not clash. */}}
{{- define "laggard.globalName" -}}
{{- list (include "laggard.name" .) .Release.Namespace | uniq | join "-" -}}
{{- end -}}

{{- define "laggard.tokensSecret" -}}
{{- .Values.tokens.existingSecret | default (printf "%s-tokens" (include "laggard.name" .)) -}}
{{- end -}}

{{- define "laggard.tlsSecret" -}}
{{- .Values.tls.existingSecret | default (printf "%s-tls" (include "laggard.name" .)) -}}
{{- end -}}

{{- define "laggard.host" -}}
{{- include "laggard.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "laggard.scheme" -}}
{{- .Values.tls.enabled | ternary "https" "http" -}}
{{- end -}}

{{- define "laggard.url" -}}
{{- include "laggard.scheme" . }}://{{ include "laggard.host" . }}:9470
{{- end -}}

{{/* As a JSON list. Each replica judges from its own window, so an agent pushes to all of them. */}}
{{- define "laggard.pushUrls" -}}
{{- $urls := list (include "laggard.url" .) -}}
{{- if gt (int .Values.analyzer.replicas) 1 -}}
  {{- $urls = list -}}
  {{- range until (int .Values.analyzer.replicas) -}}
    {{- $urls = printf "%s://%s-%d.%s.svc:9470" (include "laggard.scheme" $) (include "laggard.name" $) . $.Release.Namespace | append $urls -}}
  {{- end -}}
{{- end -}}
{{- .Values.agent.analyzers | default $urls | toJson -}}
{{- end -}}

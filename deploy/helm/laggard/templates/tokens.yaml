{{- if and .Values.analyzer.enabled (not .Values.tokens.existingSecret) }}
{{- $tokens := include "laggard.tokens" . | fromJson }}
# It outlives the release, as the analyzer's volume does.
apiVersion: v1
kind: Secret
{{ include "laggard.metadata" (dict "root" . "suffix" "-tokens" "annotations" (dict "helm.sh/resource-policy" "keep")) }}
data: {{- toYaml $tokens | nindent 2 }}
{{- if and .Values.probes.enabled (eq .Values.tokens.agents "shared") }}
---
apiVersion: v1
kind: Secret
{{ include "laggard.metadata" (dict "root" . "suffix" "-tokens" "namespace" .Values.probes.namespace) }}
data: {{- pick $tokens "agent" | toYaml | nindent 2 }}
{{- end }}
{{- end }}

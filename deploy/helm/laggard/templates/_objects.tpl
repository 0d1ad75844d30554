{{/* Parts that several objects have. */}}

{{/* Takes `root`, and optionally a `suffix` or whole `name`, `namespace`, `global`, `labels` and `annotations`. */}}
{{- define "laggard.metadata" -}}
{{- $base := include (.global | default false | ternary "laggard.globalName" "laggard.name") .root -}}
metadata:
  name: {{ .name | default (print $base (.suffix | default "")) }}
  {{- if not .global }}
  namespace: {{ .namespace | default .root.Release.Namespace | toYaml }}
  {{- end }}
  {{- with merge (dict) (.labels | default dict) (include "laggard.releaseLabels" .root | fromYaml) (.root.Values.commonLabels | default dict) }}
  labels: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end -}}

{{/* Takes `root`, the `name` that selectors use, the pod's `values`, and optionally `checksums`. */}}
{{- define "laggard.podMetadata" -}}
{{- $release := include "laggard.releaseLabels" .root | fromYaml -}}
metadata:
  labels: {{- merge (dict "app.kubernetes.io/name" .name) (.values.podLabels | default dict) $release (.root.Values.commonLabels | default dict) | toYaml | nindent 4 }}
  {{- with merge (.checksums | default "" | fromYaml) (.values.podAnnotations | default dict) }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end -}}

{{/* The entries of a dict that are not empty, as YAML. */}}
{{- define "laggard.given" -}}
{{- $given := dict -}}
{{- range $key, $value := . }}{{ if $value }}{{ $_ := set $given $key $value }}{{ end }}{{ end -}}
{{- with $given }}{{ toYaml . }}{{ end -}}
{{- end -}}

{{/* The volume from which an agent or a probe reads its token. */}}
{{- define "laggard.tokenVolume" -}}
{{- if eq .Values.tokens.agents "bound" -}}
# The analyzer accepts this token for the pod's own node alone. The kubelet renews it.
- name: token
  projected:
    sources:
      - serviceAccountToken: {audience: laggard, expirationSeconds: 3600, path: agent}
{{- else -}}
{{ include "laggard.sharedTokenVolume" . }}
{{- end -}}
{{- end -}}

{{- define "laggard.sharedTokenVolume" -}}
- name: token
  secret: {secretName: {{ include "laggard.tokensSecret" . }}, items: [{key: agent, path: agent}]}
{{- end -}}

{{- define "laggard.caMount" -}}
- {name: ca, mountPath: /etc/laggard-ca, readOnly: true}
{{- end -}}

{{- define "laggard.caVolume" -}}
- {name: ca, configMap: {name: {{ include "laggard.name" . }}-ca}}
{{- end -}}

{{- define "laggard.caFile" -}}
/etc/laggard-ca/ca.crt
{{- end -}}

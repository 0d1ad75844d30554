{{- if include "laggard.makesCertificate" . }}
apiVersion: v1
kind: Secret
{{ include "laggard.metadata" (dict "root" . "suffix" "-tls" "annotations" (dict "laggard/names" (include "laggard.certificateNames" .))) }}
type: kubernetes.io/tls
data: {{- include "laggard.certificate" . | fromJson | toYaml | nindent 2 }}
{{- end }}
{{- with $ca := include "laggard.ca" . }}
{{- range list $.Release.Namespace ($.Values.probes.enabled | ternary $.Values.probes.namespace "") | compact }}
---
# Apart from the key, since a node may read the whole of any Secret that one of its pods mounts.
apiVersion: v1
kind: ConfigMap
{{ include "laggard.metadata" (dict "root" $ "suffix" "-ca" "namespace" .) }}
data:
  ca.crt: {{ quote $ca }}
{{- end }}
{{- end }}

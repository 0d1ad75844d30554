{{- if and .Values.analyzer.enabled (gt (int .Values.analyzer.replicas) 1) }}
{{- $name := include "laggard.name" . }}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "laggard.metadata" (dict "root" .) }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
{{- range until (int .Values.analyzer.replicas) }}
---
# Agents push to each replica. A headless Service would do too, but an upgrade cannot make a Service headless.
apiVersion: v1
kind: Service
{{ include "laggard.metadata" (dict "root" $ "suffix" (printf "-%d" .)) }}
spec:
  selector: {statefulset.kubernetes.io/pod-name: {{ $name }}-{{ . }}}
  ports: [{name: http, port: 9470, targetPort: http}]
{{- end }}
{{- end }}

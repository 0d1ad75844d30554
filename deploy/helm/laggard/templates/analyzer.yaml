{{- if .Values.analyzer.enabled }}
{{- $name := include "laggard.name" . }}
{{- $values := .Values.analyzer }}
{{- $hasReplicas := gt (int $values.replicas) 1 -}}
apiVersion: apps/v1
kind: StatefulSet
{{ include "laggard.metadata" (dict "root" .) }}
spec:
  replicas: {{ int $values.replicas }}
  serviceName: {{ $name }}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    {{- include "laggard.podMetadata" (dict "root" . "name" $name "values" $values "checksums" (include "laggard.analyzerChecksums" .)) | nindent 4 }}
    spec:
      serviceAccountName: {{ $name }}
      # They would set LAGGARD_* variables.
      enableServiceLinks: false
      {{- with include "laggard.given" (dict
        "affinity" $values.affinity
        "imagePullSecrets" .Values.image.pullSecrets
        "nodeSelector" $values.nodeSelector
        "priorityClassName" $values.priorityClassName
        "securityContext" $values.podSecurityContext
        "tolerations" $values.tolerations) }}
      {{- nindent 6 . }}
      {{- end }}
      {{- if and $hasReplicas (not $values.affinity) }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: {{ $name }}}
      {{- end }}
      containers:
        - name: analyzer
          image: {{ include "laggard.image" . | toYaml }}
          {{- with include "laggard.given" (dict "imagePullPolicy" .Values.image.pullPolicy "resources" $values.resources) }}
          {{- nindent 10 . }}
          {{- end }}
          command: [laggard]
          args: [serve, --config=/etc/laggard/laggard.toml]
          env:
            {{- if ne $values.logLevel "info" }}
            - {name: LAGGARD_LOG_LEVEL, value: {{ $values.logLevel }}}
            {{- end }}
            # For commands that `kubectl exec` runs.
            - name: LAGGARD_TOKEN_FILE
              value: {{ dig "access" "operator_tokens_file" (.Values.tokens.operatorInSecret | ternary "/run/secrets/laggard/operator" "/var/lib/laggard/operator.token") $values.config | toYaml }}
            {{- if .Values.tls.enabled }}
            - {name: LAGGARD_ANALYZER, value: {{ include "laggard.url" . | quote }}}
            - {name: LAGGARD_CA_FILE, value: {{ include "laggard.caFile" . }}}
            {{- end }}
            {{- with $values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports: [{name: http, containerPort: 9470}]
          readinessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ include "laggard.scheme" . | upper }}}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ include "laggard.scheme" . | upper }}}
            periodSeconds: 30
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/laggard}
            - {name: config, mountPath: /etc/laggard, readOnly: true}
            - {name: tokens, mountPath: /run/secrets/laggard, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /run/secrets/laggard-tls, readOnly: true}
            {{- include "laggard.caMount" . | nindent 12 }}
            {{- end }}
            {{- if $values.database.existingSecret }}
            - {name: database, mountPath: /run/secrets/laggard-database, readOnly: true}
            {{- end }}
            {{- with $values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: tokens, secret: {secretName: {{ include "laggard.tokensSecret" . }}}}
        - {name: scratch, emptyDir: {}}
        {{- if .Values.tls.enabled }}
        - {name: tls, secret: {secretName: {{ include "laggard.tlsSecret" . }}}}
        {{- include "laggard.caVolume" . | nindent 8 }}
        {{- end }}
        {{- with $values.database.existingSecret }}
        - name: database
          secret: {secretName: {{ quote . }}, items: [{key: {{ quote $values.database.key }}, path: url}]}
        {{- end }}
        {{- if not $values.persistence.enabled }}
        - {name: data, emptyDir: {}}
        {{- end }}
        {{- with $values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
  {{- if $values.persistence.enabled }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $values.persistence.size }}}
  {{- end }}
---
apiVersion: v1
kind: Service
{{ include "laggard.metadata" (dict "root" . "annotations" $values.service.annotations) }}
spec:
  {{- if ne $values.service.type "ClusterIP" }}
  type: {{ $values.service.type }}
  {{- end }}
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports: [{name: http, port: 9470, targetPort: http}]
{{- end }}

{{- if .Values.probes.enabled }}
{{- $values := .Values.probes }}
{{- /* The analyzer looks for the PodTemplate and the Service under this name. */}}
{{- $object := dict "root" . "name" "laggard-probe" "namespace" $values.namespace }}
{{- if $values.createNamespace }}
---
# The namespace is apart, since whoever makes pods can read its secrets.
apiVersion: v1
kind: Namespace
{{ include "laggard.metadata" (dict "root" . "name" $values.namespace "global" true) }}
{{- end }}
---
# It has no rights. The analyzer accepts its pods' tokens.
apiVersion: v1
kind: ServiceAccount
{{ include "laggard.metadata" $object }}
---
apiVersion: v1
kind: PodTemplate
{{ include "laggard.metadata" $object }}
template:
  {{- include "laggard.podMetadata" (dict "root" . "name" "laggard-probe" "values" $values) | nindent 2 }}
  spec:
    serviceAccountName: laggard-probe
    automountServiceAccountToken: false
    {{- if $values.hostNetwork }}
    hostNetwork: true
    dnsPolicy: ClusterFirstWithHostNet
    {{- end }}
    {{- with include "laggard.given" (pick $values "imagePullSecrets" "runtimeClassName" "tolerations") }}
    {{- nindent 4 . }}
    {{- end }}
    containers:
      # Laggard sets the first container's command. Give it the network that a training pod has.
      - name: probe
        # Your training image, with Laggard's wheel in it.
        image: {{ required "probes.image is not set: name your training image, with Laggard's wheel in it" $values.image | toYaml }}
        {{- with include "laggard.given" (dict "env" $values.extraEnv "resources" $values.resources "securityContext" $values.securityContext) }}
        {{- nindent 8 . }}
        {{- end }}
        volumeMounts:
          - {name: token, mountPath: /run/secrets/laggard, readOnly: true}
          - {name: shared-memory, mountPath: /dev/shm}
          {{- if .Values.tls.enabled }}{{ include "laggard.caMount" . | nindent 10 }}{{ end }}
          {{- with $values.extraVolumeMounts }}{{ toYaml . | nindent 10 }}{{ end }}
    volumes:
      {{- include "laggard.tokenVolume" . | nindent 6 }}
      - name: shared-memory
        emptyDir: {medium: Memory}
      {{- if .Values.tls.enabled }}{{ include "laggard.caVolume" . | nindent 6 }}{{ end }}
      {{- with $values.extraVolumes }}{{ toYaml . | nindent 6 }}{{ end }}
---
# The pods find each other as POD.laggard-probe.
apiVersion: v1
kind: Service
{{ include "laggard.metadata" $object }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: laggard-probe}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "laggard.metadata" (omit $object "name") }}
rules:
  - {apiGroups: [""], resources: [podtemplates], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "laggard.metadata" (omit $object "name") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "laggard.name" . }}}
subjects: [{kind: ServiceAccount, name: {{ include "laggard.name" . }}, namespace: {{ toYaml .Release.Namespace }}}]
{{- end }}
{{- end }}

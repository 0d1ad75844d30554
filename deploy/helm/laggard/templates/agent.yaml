{{- if .Values.agent.enabled }}
{{- $name := printf "%s-agent" (include "laggard.name" .) }}
{{- $values := .Values.agent }}
{{- $ca := include "laggard.ca" . -}}
apiVersion: apps/v1
kind: DaemonSet
{{ include "laggard.metadata" (dict "root" . "name" $name) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ $values.maxUnavailable }}}
  template:
    {{- include "laggard.podMetadata" (dict "root" . "name" $name "values" $values "checksums" (include "laggard.agentChecksums" .)) | nindent 4 }}
    spec:
      serviceAccountName: {{ $name }}
      # NVML names processes by their PID on the host.
      hostPID: true
      enableServiceLinks: false
      {{- if $values.gke }}{{ include "laggard.gke.network" . | nindent 6 }}{{ end }}
      {{- with include "laggard.given" (dict
        "imagePullSecrets" .Values.image.pullSecrets
        "nodeSelector" $values.nodeSelector
        "priorityClassName" $values.priorityClassName
        "runtimeClassName" $values.runtimeClassName
        "tolerations" $values.tolerations) }}
      {{- nindent 6 . }}
      {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            # An open NVML blocks an upgrade of the driver, and the GPU Operator evicts no
            # DaemonSet. It pauses its labels meanwhile, which takes the agent off the node.
            nodeSelectorTerms:
              {{- range $values.gpuNodes }}
              - matchExpressions:
                  - {{ toYaml . | indent 20 | trim }}
                  {{- range list "operator-validator" "dcgm-exporter" "client" }}
                  - {key: nvidia.com/gpu.deploy.{{ . }}, operator: NotIn, values: [paused-for-driver-upgrade]}
                  {{- end }}
              {{- end }}
      containers:
        - name: agent
          image: {{ include "laggard.image" . | toYaml }}
          {{- with include "laggard.given" (dict "imagePullPolicy" .Values.image.pullPolicy "resources" $values.resources) }}
          {{- nindent 10 . }}
          {{- end }}
          command: [laggard-agent]
          args:
            {{- range include "laggard.pushUrls" . | fromJsonArray }}
            - --analyzer={{ . }}
            {{- end }}
            - --token-file=/run/secrets/laggard/agent
            - --host=$(NODE_NAME)
            - --kubernetes
            - --listen=0.0.0.0:9471
            - --sysfs=/host/sys
            # Where no runtime adds NVML: the GPU Operator's driver, then the host's own.
            - --driver-root=/run/nvidia/driver
            - --driver-root=/host
            - --exit-without-gpus=120
            {{- if ne .Values.cluster "default" }}
            - --cluster={{ .Values.cluster }}
            {{- end }}
            {{- if $ca }}
            - --ca-file={{ include "laggard.caFile" . }}
            {{- end }}
            {{- with $values.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Under NVIDIA's container runtime this adds NVML. The agent holds no GPU.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- if $values.gke }}{{ include "laggard.gke.env" . | nindent 12 }}{{ end }}
            {{- with $values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports: [{name: metrics, containerPort: 9471}]
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if $values.runtimeClassName }}
            {{- include "laggard.unprivileged" . | nindent 12 }}
            {{- else }}
            # Only such a container sees every GPU under any runtime, without holding one.
            privileged: true
            {{- end }}
          volumeMounts:
            - {name: socket, mountPath: /run/laggard}
            - {name: sysfs, mountPath: /host/sys, readOnly: true}
            - {name: operator, mountPath: /run/nvidia, readOnly: true, mountPropagation: HostToContainer}
            - {name: libraries, mountPath: /host/usr, readOnly: true}
            - {name: token, mountPath: /run/secrets/laggard, readOnly: true}
            {{- if $ca }}{{ include "laggard.caMount" . | nindent 12 }}{{ end }}
            {{- if $values.gke }}{{ include "laggard.gke.mount" . | nindent 12 }}{{ end }}
            {{- with $values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: socket
          hostPath: {path: /run/laggard, type: DirectoryOrCreate}
        - name: sysfs
          hostPath: {path: /sys, type: Directory}
        - name: operator
          hostPath: {path: /run/nvidia, type: DirectoryOrCreate}
        - name: libraries
          hostPath: {path: /usr, type: Directory}
        {{- include "laggard.tokenVolume" . | nindent 8 }}
        {{- if $ca }}{{ include "laggard.caVolume" . | nindent 8 }}{{ end }}
        {{- if $values.gke }}{{ include "laggard.gke.volume" . | nindent 8 }}{{ end }}
        {{- with $values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}

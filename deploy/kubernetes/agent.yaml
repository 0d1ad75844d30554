apiVersion: apps/v1
kind: DaemonSet
metadata: {name: laggard-agent, namespace: laggard}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: laggard-agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: laggard-agent}
    spec:
      serviceAccountName: laggard-agent
      # NVML names processes by their PID on the host.
      hostPID: true
      enableServiceLinks: false
      # A suspect stays in sight under Laggard's own taint, and under any other.
      tolerations: [{operator: Exists}]
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
              - matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: Exists}]
      containers:
        - name: agent
          image: laggard
          command: [laggard-agent]
          args:
            - --analyzer=http://laggard.laggard.svc:9470
            - --token-file=/run/secrets/laggard/agent
            - --host=$(NODE_NAME)
            - --kubernetes
            - --listen=0.0.0.0:9471
            - --sysfs=/host/sys
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # NVIDIA's container runtime then shows it every GPU, and it holds none.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports: [{name: metrics, containerPort: 9471}]
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            # To read the environment of other users' processes.
            capabilities: {drop: [ALL], add: [SYS_PTRACE, DAC_READ_SEARCH]}
            appArmorProfile: {type: Unconfined}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: socket, mountPath: /run/laggard}
            - {name: sysfs, mountPath: /host/sys, readOnly: true}
            - {name: token, mountPath: /run/secrets/laggard, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/laggard, type: DirectoryOrCreate}
        - name: sysfs
          hostPath: {path: /sys, type: Directory}
        - name: token
          secret: {secretName: laggard-tokens, items: [{key: agent, path: agent}]}

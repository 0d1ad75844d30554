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
              # An open NVML blocks an upgrade of the driver, and the GPU Operator evicts no
              # DaemonSet. It pauses these labels meanwhile, which takes the agent off the node.
              - matchExpressions:
                  - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
                  - &validator {key: nvidia.com/gpu.deploy.operator-validator, operator: NotIn, values: [paused-for-driver-upgrade]}
                  - &exporter {key: nvidia.com/gpu.deploy.dcgm-exporter, operator: NotIn, values: [paused-for-driver-upgrade]}
                  - &client {key: nvidia.com/gpu.deploy.client, operator: NotIn, values: [paused-for-driver-upgrade]}
              - matchExpressions:
                  - {key: cloud.google.com/gke-accelerator, operator: Exists}
                  - *validator
                  - *exporter
                  - *client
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
            # Where no runtime adds NVML: the GPU Operator's driver, then the host's own.
            - --driver-root=/run/nvidia/driver
            - --driver-root=/host
            - --exit-without-gpus=120
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Under NVIDIA's container runtime this adds NVML. The agent holds no GPU.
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
            # Only such a container sees every GPU under any runtime, without holding one.
            privileged: true
          volumeMounts:
            - {name: socket, mountPath: /run/laggard}
            - {name: sysfs, mountPath: /host/sys, readOnly: true}
            - {name: operator, mountPath: /run/nvidia, readOnly: true, mountPropagation: HostToContainer}
            - {name: libraries, mountPath: /host/usr, readOnly: true}
            - {name: token, mountPath: /run/secrets/laggard, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/laggard, type: DirectoryOrCreate}
        - name: sysfs
          hostPath: {path: /sys, type: Directory}
        - name: operator
          hostPath: {path: /run/nvidia, type: DirectoryOrCreate}
        - name: libraries
          hostPath: {path: /usr, type: Directory}
        - name: token
          secret: {secretName: laggard-tokens, items: [{key: agent, path: agent}]}

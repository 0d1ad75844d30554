# GKE has no NVIDIA container runtime: the driver is a folder on the host, and only a privileged
# container sees GPUs that it does not hold.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: laggard-agent, namespace: laggard}
spec:
  template:
    spec:
      containers:
        - name: agent
          env: [{name: LAGGARD_NVML_LIBRARY, value: /usr/local/nvidia/lib64/libnvidia-ml.so.1}]
          securityContext: {privileged: true}
          volumeMounts: [{name: driver, mountPath: /usr/local/nvidia, readOnly: true}]
      volumes:
        - name: driver
          hostPath: {path: /home/kubernetes/bin/nvidia}

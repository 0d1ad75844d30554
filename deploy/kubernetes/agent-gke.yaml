# Made from the Helm chart by deploy/helm/make-manifests.
# On GKE the driver is a folder on the host, and the metadata service gives the VM's instance id.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: laggard-agent
  namespace: laggard
spec:
  template:
    spec:
      # Under Workload Identity, only the host's network reaches the service that knows the VM.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: agent
          env:
            - {name: LAGGARD_NVML_LIBRARY, value: /usr/local/nvidia/lib64/libnvidia-ml.so.1}
            - {name: LAGGARD_GOOGLE_METADATA, value: "http://metadata.google.internal"}
          volumeMounts:
            - {name: driver, mountPath: /usr/local/nvidia, readOnly: true}
      volumes:
        - name: driver
          hostPath: {path: /home/kubernetes/bin/nvidia}

# On GKE the driver is a folder on the host, and the metadata service gives the VM's instance id.
apiVersion: apps/v1
kind: DaemonSet
{{ include "laggard.metadata" (dict "root" . "suffix" "-agent") }}
spec:
  template:
    spec:
      {{- include "laggard.gke.network" . | nindent 6 }}
      containers:
        - name: agent
          env: {{- include "laggard.gke.env" . | nindent 12 }}
          volumeMounts: {{- include "laggard.gke.mount" . | nindent 12 }}
      volumes: {{- include "laggard.gke.volume" . | nindent 8 }}

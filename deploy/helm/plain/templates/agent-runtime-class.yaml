# For a cluster with the runtime class `nvidia`, whose runtime gives the agent its GPUs and NVML.
# The agent then needs no privileged container.
apiVersion: apps/v1
kind: DaemonSet
{{ include "laggard.metadata" (dict "root" . "suffix" "-agent") }}
spec:
  template:
    spec:
      runtimeClassName: nvidia
      containers:
        - name: agent
          securityContext: {{- include "laggard.unprivileged" . | nindent 12 }}

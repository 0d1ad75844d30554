# For Kubernetes before 1.30, whose tokens name no node. All agents then send the same token.
apiVersion: apps/v1
kind: DaemonSet
{{ include "laggard.metadata" (dict "root" . "suffix" "-agent") }}
spec:
  template:
    spec:
      volumes:
        {{- include "laggard.sharedTokenVolume" . | nindent 8 }}
          projected: null

# Made from the Helm chart by deploy/helm/make-manifests.
# For Kubernetes before 1.30, whose tokens name no node. All agents then send the same token.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: laggard-agent
  namespace: laggard
spec:
  template:
    spec:
      volumes:
        - name: token
          secret: {secretName: laggard-tokens, items: [{key: agent, path: agent}]}
          projected: null

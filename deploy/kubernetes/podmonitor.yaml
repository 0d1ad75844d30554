# Made from the Helm chart by deploy/helm/make-manifests.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: laggard
  namespace: laggard
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: laggard}
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: {name: laggard-tokens, key: reader}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: laggard-agent
  namespace: laggard
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: laggard-agent}
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      # The dashboards select by it. It must equal the agents' --cluster.
      relabelings: [{targetLabel: cluster, replacement: default}]

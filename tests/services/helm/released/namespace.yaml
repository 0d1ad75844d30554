apiVersion: v1
kind: Namespace
metadata:
  name: laggard
  labels:
    # The agent shares the host's PID namespace.
    pod-security.kubernetes.io/enforce: privileged

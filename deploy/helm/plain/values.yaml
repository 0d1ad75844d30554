# The chart's values for the manifests in deploy/kubernetes.
tokens:
  existingSecret: laggard-tokens
  # Pods of earlier releases send the shared token, and their Secret has no key `operator`.
  acceptShared: true
  operatorInSecret: false
analyzer:
  config:
    access:
      kubernetes:
        # So that probe.yaml, which is applied by itself, needs no change here.
        service_accounts: [laggard-probe/laggard-probe]
probes:
  image: training
podMonitors:
  enabled: true

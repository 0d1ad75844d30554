# Made from the Helm chart by deploy/helm/make-manifests.
# For a cluster with the runtime class `nvidia`, whose runtime gives the agent its GPUs and NVML.
# The agent then needs no privileged container.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: laggard-agent
  namespace: laggard
spec:
  template:
    spec:
      runtimeClassName: nvidia
      containers:
        - name: agent
          securityContext:
            privileged: false
            # To read the environment of other users' processes.
            capabilities: {drop: [ALL], add: [SYS_PTRACE, DAC_READ_SEARCH]}
            appArmorProfile: {type: Unconfined}
            seccompProfile: {type: RuntimeDefault}

{{/* The agent's variants. The patches in deploy/kubernetes are made from these too. */}}

{{- define "laggard.gke.network" -}}
# Under Workload Identity, only the host's network reaches the service that knows the VM.
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end -}}

{{- define "laggard.gke.env" -}}
- {name: LAGGARD_NVML_LIBRARY, value: /usr/local/nvidia/lib64/libnvidia-ml.so.1}
- {name: LAGGARD_GOOGLE_METADATA, value: "http://metadata.google.internal"}
{{- end -}}

{{- define "laggard.gke.mount" -}}
- {name: driver, mountPath: /usr/local/nvidia, readOnly: true}
{{- end -}}

{{- define "laggard.gke.volume" -}}
- name: driver
  hostPath: {path: /home/kubernetes/bin/nvidia}
{{- end -}}

{{- define "laggard.unprivileged" -}}
privileged: false
# To read the environment of other users' processes.
capabilities: {drop: [ALL], add: [SYS_PTRACE, DAC_READ_SEARCH]}
appArmorProfile: {type: Unconfined}
seccompProfile: {type: RuntimeDefault}
{{- end -}}

# docs/helm.md has examples. values.schema.json refuses any key that is not here.

# The name of the analyzer's objects, and the start of all other names. By default it is the release's.
fullnameOverride: ""
# Added to every object and pod.
commonLabels: {}
# This cluster's name in Laggard's cases and metrics.
cluster: default

image:
  # Build it from deploy/Dockerfile, and name it here as your nodes can pull it.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  # sha256:... It wins over the tag.
  digest: ""
  pullPolicy: ""
  # Such as [{name: registry}].
  pullSecrets: []

tokens:
  # A Secret of yours with the keys `reader`, `operator` and `agent`. Without one, the chart generates them.
  existingSecret: ""
  # What agents and probes send to the analyzer.
  #   bound: their pod's service account token, which is valid for its node alone. Needs Kubernetes 1.30.
  #   shared: the Secret's key `agent`, which is valid for any host.
  agents: bound
  # Accept the key `agent` beside bound tokens, as for agents outside the cluster.
  acceptShared: false
  # If false, the Secret needs no key `operator`: the analyzer writes operator.token to its volume.
  operatorInSecret: true

tls:
  # Serve HTTPS. Without existingSecret, the chart generates a certificate and its authority.
  enabled: false
  # A Secret of yours with the keys tls.crt and tls.key.
  existingSecret: ""
  # The PEM certificate of the authority that signed existingSecret, or the certificates of agent.analyzers.
  ca: ""
  # More DNS names for a generated certificate.
  extraNames: []

rbac:
  # If false, you grant the service accounts their rights.
  create: true

scheduler:
  # Lets the analyzer look up jobs, taint nodes and move jobs. If false, it only detects.
  enabled: true
  # If false, the analyzer gets no right to patch a job, and a person moves jobs.
  moveJobs: true

analyzer:
  enabled: true
  # More than one needs a database.
  replicas: 1
  # The tables of laggard.toml, such as {cases: {mode: approve}}. They are merged over what the chart sets.
  config: {}
  logLevel: info
  database:
    # A Secret with a PostgreSQL URL. Without one, the store is SQLite on the volume below.
    existingSecret: ""
    key: uri
  # Kubernetes lets none of these change after the install.
  persistence:
    # If false, the volume is an emptyDir, and goes with the pod.
    enabled: true
    size: 10Gi
    # By default, the cluster's default class.
    storageClass: ""
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  # For a cloud identity, such as {eks.amazonaws.com/role-arn: ...}.
  serviceAccountAnnotations: {}
  nodeSelector: {}
  tolerations: []
  # By default, replicas prefer separate nodes.
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  extraEnv: []
  # For the files that `config` names, such as a webhook's URL.
  extraVolumes: []
  extraVolumeMounts: []

agent:
  enabled: true
  # The URLs to push to. By default, each replica of this release's analyzer.
  analyzers: []
  # Use GKE's driver and metadata service. This puts the agent on the host's network.
  gke: false
  # A runtime class that gives the agent the GPUs, such as `nvidia`. The agent is then not privileged.
  runtimeClassName: ""
  # A node gets an agent if it matches any one of these, and nodeSelector.
  gpuNodes:
    - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
    - {key: cloud.google.com/gke-accelerator, operator: Exists}
  nodeSelector: {}
  # A suspect stays in sight under Laggard's own taint, and under any other.
  tolerations: [{operator: Exists}]
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}
  # How many agents an upgrade replaces at a time.
  maxUnavailable: 10%
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  # Flags of laggard-agent, such as [--ports=mlx5_0:1].
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# Pods that test a suspect node under a known load. Give them the network that a training pod has.
probes:
  enabled: false
  # It is not the release's, since whoever makes pods in a namespace can read its Secrets.
  namespace: laggard-probe
  createNamespace: true
  # Your training image, with Laggard's wheel in it.
  image: ""
  imagePullSecrets: []
  resources:
    limits: {nvidia.com/gpu: 8}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  hostNetwork: false
  runtimeClassName: ""
  securityContext: {}
  podLabels: {}
  podAnnotations: {}
  # Flags of `laggard probe`, such as [--long].
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# For the Prometheus Operator. Give both the labels that your Prometheus selects by.
podMonitors:
  enabled: false
  labels: {}
  # By default, Prometheus's own.
  interval: ""
alerts:
  enabled: false
  labels: {}
  # Where your team keeps docs/runbook.md.
  runbookUrl: ""
  # The names of alerts to leave out.
  disabled: []

# ConfigMaps for Grafana's dashboard sidecar.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}
  # By default, the release's.
  namespace: ""

apiVersion: v1
kind: ServiceAccount
metadata: {name: laggard-agent, namespace: laggard}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: laggard-agent}
rules:
  # To learn which job each pod on its node belongs to.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: laggard-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: laggard-agent}
subjects: [{kind: ServiceAccount, name: laggard-agent, namespace: laggard}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: laggard, namespace: laggard}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: laggard}
rules:
  # To see where a job runs, whether it may be stopped, and whether it has somewhere to go.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [clusterqueues], verbs: [get]}
  # To tell a job that has ended from one that waits, for the kinds that a person moves.
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
  # To suspend and resume a job. Without `patch` on a kind, Laggard refuses to move it.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, patch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, patch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, patch]}
  - apiGroups: [kubeflow.org]
    resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
    verbs: [get, patch]
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, list, patch]}
  # To taint a node, set its condition, keep it from being scaled down, and label it for GKE.
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: laggard}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: laggard}
subjects: [{kind: ServiceAccount, name: laggard, namespace: laggard}]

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
  # To see where a job runs, whether it would outlive a move, and whether it has somewhere to go.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - apiGroups: [kubeflow.org]
    resources: [jaxjobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
    verbs: [get]
  # To taint a node, set its condition, label it for GKE, and evict. Without these it only watches.
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: laggard}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: laggard}
subjects: [{kind: ServiceAccount, name: laggard, namespace: laggard}]

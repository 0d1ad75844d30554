apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: laggard
resources:
  - namespace.yaml
  - rbac.yaml
  - agent.yaml
  - analyzer.yaml
  # With the Prometheus Operator:
  # - podmonitor.yaml
configMapGenerator:
  - name: laggard
    files: [laggard.toml]
# On GKE. Elsewhere, agent-runtime-class.yaml in its place takes away the agent's privileges.
# Before Kubernetes 1.30, also add agent-shared-token.yaml.
# patches: [{path: agent-gke.yaml}]
images:
  # Build it from deploy/Dockerfile, and name it here as your nodes can pull it.
  - name: laggard
    newName: laggard
    newTag: 0.1.0

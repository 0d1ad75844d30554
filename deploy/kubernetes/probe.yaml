# Made from the Helm chart by deploy/helm/make-manifests.
# Lets the analyzer probe a suspect: see docs/kubernetes.md. Set the image and the devices, and apply it by itself.
# The namespace is apart, since whoever makes pods can read its secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: laggard-probe
---
# It has no rights. The analyzer accepts its pods' tokens.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: laggard-probe
  namespace: laggard-probe
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: laggard
  namespace: laggard-probe
rules:
  - {apiGroups: [""], resources: [podtemplates], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: laggard
  namespace: laggard-probe
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: laggard}
subjects: [{kind: ServiceAccount, name: laggard, namespace: laggard}]
---
# The pods find each other as POD.laggard-probe.
apiVersion: v1
kind: Service
metadata:
  name: laggard-probe
  namespace: laggard-probe
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: laggard-probe}
---
apiVersion: v1
kind: PodTemplate
metadata:
  name: laggard-probe
  namespace: laggard-probe
template:
  metadata:
    labels:
      app.kubernetes.io/name: laggard-probe
  spec:
    serviceAccountName: laggard-probe
    automountServiceAccountToken: false
    tolerations:
    - key: nvidia.com/gpu
      operator: Exists
    containers:
      # Laggard sets the first container's command. Give it the network that a training pod has.
      - name: probe
        # Your training image, with Laggard's wheel in it.
        image: training
        resources:
          limits:
            nvidia.com/gpu: 8
        volumeMounts:
          - {name: token, mountPath: /run/secrets/laggard, readOnly: true}
          - {name: shared-memory, mountPath: /dev/shm}
    volumes:
      # The analyzer accepts this token for the pod's own node alone. The kubelet renews it.
      - name: token
        projected:
          sources:
            - serviceAccountToken: {audience: laggard, expirationSeconds: 3600, path: agent}
      - name: shared-memory
        emptyDir: {medium: Memory}

# Made from the Helm chart by deploy/helm/make-manifests.
apiVersion: v1
kind: Service
metadata:
  name: laggard
  namespace: laggard
spec:
  selector: {app.kubernetes.io/name: laggard}
  ports: [{name: http, port: 9470, targetPort: http}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: laggard
  namespace: laggard
spec:
  replicas: 1
  serviceName: laggard
  selector:
    matchLabels: {app.kubernetes.io/name: laggard}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: laggard
    spec:
      serviceAccountName: laggard
      # They would set LAGGARD_* variables.
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: analyzer
          image: laggard
          resources:
            requests:
              cpu: 500m
              memory: 1Gi
          command: [laggard]
          args: [serve, --config=/etc/laggard/laggard.toml]
          env:
            # For commands that `kubectl exec` runs.
            - name: LAGGARD_TOKEN_FILE
              value: /var/lib/laggard/operator.token
          ports: [{name: http, containerPort: 9470}]
          readinessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTP}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTP}
            periodSeconds: 30
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/laggard}
            - {name: config, mountPath: /etc/laggard, readOnly: true}
            - {name: tokens, mountPath: /run/secrets/laggard, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: laggard}}
        - {name: tokens, secret: {secretName: laggard-tokens}}
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}

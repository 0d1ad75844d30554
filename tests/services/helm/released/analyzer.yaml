apiVersion: apps/v1
kind: StatefulSet
metadata: {name: laggard, namespace: laggard}
spec:
  replicas: 1
  serviceName: laggard
  selector:
    matchLabels: {app.kubernetes.io/name: laggard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: laggard}
    spec:
      serviceAccountName: laggard
      # They would set LAGGARD_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: analyzer
          image: laggard
          command: [laggard]
          args: [serve, --config=/etc/laggard/laggard.toml]
          ports: [{name: http, containerPort: 9470}]
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 1Gi}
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
---
apiVersion: v1
kind: Service
metadata: {name: laggard, namespace: laggard}
spec:
  selector: {app.kubernetes.io/name: laggard}
  ports: [{name: http, port: 9470, targetPort: http}]

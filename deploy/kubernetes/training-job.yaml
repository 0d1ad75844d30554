# An example, which kustomization.yaml does not apply. Copy the marked parts into your own pods.
apiVersion: batch/v1
kind: Job
metadata: {name: example}
spec:
  template:
    spec:
      restartPolicy: OnFailure
      # Laggard: copies the plugin out of its image. It loads under glibc 2.17 and later.
      initContainers:
        - name: laggard-plugin
          image: laggard:0.1.0
          command: [cp, /usr/lib/laggard/libnccl_profiler_laggard.so, /opt/laggard/]
          volumeMounts: [{name: laggard-plugin, mountPath: /opt/laggard}]
      containers:
        - name: train
          image: your-training-image
          resources:
            limits: {nvidia.com/gpu: 8}
          # Laggard: from here to the end.
          env: [{name: NCCL_PROFILER_PLUGIN, value: /opt/laggard/libnccl_profiler_laggard.so}]
          volumeMounts:
            - {name: laggard-plugin, mountPath: /opt/laggard, readOnly: true}
            - {name: laggard-socket, mountPath: /run/laggard, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: laggard-plugin, emptyDir: {}}
        # The job starts whether or not an agent has ever run on its node.
        - name: laggard-socket
          hostPath: {path: /run/laggard, type: DirectoryOrCreate}
        # With the default of 64 MiB the plugin stays off.
        - name: shared-memory
          emptyDir: {medium: Memory}

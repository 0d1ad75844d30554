# Copy to /etc/grafana/provisioning/datasources/ if Grafana does not know your Prometheus yet.
apiVersion: 1
datasources:
  - name: Laggard Prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090

# Copy to /etc/grafana/provisioning/dashboards/, and the files of grafana/ to the path below.
apiVersion: 1
providers:
  - name: laggard
    folder: Laggard
    type: file
    options:
      path: /usr/share/laggard/dashboards/grafana

{{/* Replaces the chart's file. Kustomize names the image, and restarts the analyzer when laggard.toml changes. */}}
{{- define "laggard.image" }}laggard{{ end -}}
{{- define "laggard.releaseLabels" }}{{ end -}}
{{- define "laggard.analyzerChecksums" }}{{ end -}}
{{- define "laggard.agentChecksums" }}{{ end -}}

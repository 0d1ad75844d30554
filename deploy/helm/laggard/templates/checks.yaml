{{- /* Makes no object. It refuses values that the schema allows one by one, and that cannot work together. */ -}}
{{- $config := .Values.analyzer.config -}}

{{- $owned := dict
  "server.listen" "the chart's Service"
  "server.data_dir" "analyzer.persistence"
  "server.tls_cert_file" "tls.enabled"
  "server.tls_key_file" "tls.enabled"
  "cases.cluster" "the value `cluster`"
  "cases.database_url_file" "analyzer.database.existingSecret"
-}}
{{- range $key, $owner := $owned -}}
  {{- $path := splitList "." $key -}}
  {{- if hasKey (get $config (first $path) | default dict) (last $path) -}}
    {{- printf "analyzer.config.%s is set by %s: remove it" $key $owner | fail -}}
  {{- end -}}
{{- end -}}

{{- $hasClients := or .Values.agent.enabled .Values.probes.enabled -}}
{{- if and $hasClients (eq .Values.tokens.agents "bound") (semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version) -}}
  {{- printf "bound tokens need Kubernetes 1.30, and this is %s: set tokens.agents=shared" .Capabilities.KubeVersion.Version | fail -}}
{{- end -}}

{{- if gt (int .Values.analyzer.replicas) 1 -}}
  {{- if not .Values.analyzer.database.existingSecret -}}
    {{- fail "analyzer.replicas over 1 needs PostgreSQL: set analyzer.database.existingSecret" -}}
  {{- end -}}
  {{- if not (or .Values.tokens.operatorInSecret (dig "access" "operator_tokens_file" "" $config)) -}}
    {{- fail "analyzer.replicas over 1 needs one operator's token for all: set tokens.operatorInSecret=true" -}}
  {{- end -}}
{{- end -}}

{{- if and .Values.tls.existingSecret (not (and .Values.tls.enabled .Values.tls.ca)) -}}
  {{- fail "tls.existingSecret needs tls.enabled=true, and tls.ca for its clients to trust: add --set-file tls.ca=ca.crt" -}}
{{- end -}}

{{- if .Values.analyzer.enabled -}}
  {{- $takesOthers := or .Values.tokens.acceptShared (eq .Values.tokens.agents "shared") $config.access -}}
  {{- if not (or .Values.agent.enabled (dig "prometheus" "url" "" $config) $takesOthers) -}}
    {{- fail "with agent.enabled=false the analyzer has no data: set analyzer.config.prometheus.url, or tokens.acceptShared=true for agents elsewhere" -}}
  {{- end -}}
{{- else if .Values.agent.enabled -}}
  {{- if not .Values.agent.analyzers -}}
    {{- fail "with analyzer.enabled=false the agents have nowhere to push: set agent.analyzers" -}}
  {{- end -}}
  {{- if and (eq .Values.tokens.agents "shared") (not .Values.tokens.existingSecret) -}}
    {{- fail "another analyzer would not know a generated token: set tokens.existingSecret" -}}
  {{- end -}}
{{- end -}}

{{- if and (not .Values.scheduler.enabled) (hasKey ($config.schedulers | default dict) "kubernetes") -}}
  {{- fail "analyzer.config.schedulers.kubernetes needs scheduler.enabled=true" -}}
{{- end -}}

{{- if .Values.probes.enabled -}}
  {{- if not (and .Values.analyzer.enabled .Values.scheduler.enabled) -}}
    {{- fail "probes.enabled needs analyzer.enabled and scheduler.enabled" -}}
  {{- end -}}
  {{- if eq .Values.probes.namespace .Release.Namespace -}}
    {{- fail "probes.namespace must not be the release's, whose Secrets a probe's pod could then mount" -}}
  {{- end -}}
{{- end -}}

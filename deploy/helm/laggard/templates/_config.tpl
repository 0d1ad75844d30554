{{/* The analyzer's laggard.toml. */}}

{{/* The service accounts whose bound tokens the analyzer accepts, as a JSON list. */}}
{{- define "laggard.boundAccounts" -}}
{{- $accounts := dig "access" "kubernetes" "service_accounts" list .Values.analyzer.config -}}
{{- if eq .Values.tokens.agents "bound" -}}
  {{- if .Values.probes.enabled -}}
    {{- $accounts = printf "%s/laggard-probe" .Values.probes.namespace | prepend $accounts -}}
  {{- end -}}
  {{- if .Values.agent.enabled -}}
    {{- $accounts = printf "%s/%s-agent" .Release.Namespace (include "laggard.name" .) | prepend $accounts -}}
  {{- end -}}
{{- end -}}
{{- uniq $accounts | toJson -}}
{{- end -}}

{{- define "laggard.probeCommand" -}}
{{- $command := list "laggard" "probe" (print "--analyzer=" (include "laggard.url" .)) "--token-file=/run/secrets/laggard/agent" -}}
{{- if ne .Values.cluster "default" }}{{ $command = print "--cluster=" .Values.cluster | append $command }}{{ end -}}
{{- if .Values.tls.enabled }}{{ $command = print "--ca-file=" (include "laggard.caFile" .) | append $command }}{{ end -}}
{{- concat $command (.Values.probes.extraArgs | default list) | toJson -}}
{{- end -}}

{{- define "laggard.toml" -}}
{{- $own := deepCopy .Values.analyzer.config -}}
{{- $cluster := eq .Values.cluster "default" | ternary (dict) (dict "cluster" .Values.cluster) -}}
{{- $accounts := include "laggard.boundAccounts" . | fromJsonArray -}}

{{- $server := dict "listen" "0.0.0.0:9470" "data_dir" "/var/lib/laggard" -}}
{{- if .Values.tls.enabled -}}
  {{- $_ := set $server "tls_cert_file" "/run/secrets/laggard-tls/tls.crt" -}}
  {{- $_ := set $server "tls_key_file" "/run/secrets/laggard-tls/tls.key" -}}
{{- end -}}

{{- $access := dict "reader_tokens_file" "/run/secrets/laggard/reader" -}}
{{- /* With no agents too, since the analyzer listens off loopback only if a push needs a token. */ -}}
{{- if or .Values.tokens.acceptShared (eq .Values.tokens.agents "shared") (not $accounts) -}}
  {{- $_ := set $access "agent_tokens_file" "/run/secrets/laggard/agent" -}}
{{- end -}}
{{- if .Values.tokens.operatorInSecret -}}
  {{- $_ := set $access "operator_tokens_file" "/run/secrets/laggard/operator" -}}
{{- end -}}
{{- if $accounts }}{{ $_ := set $access "kubernetes" (deepCopy $cluster) }}{{ end -}}

{{- $cases := deepCopy $cluster -}}
{{- $kubernetes := dict -}}
{{- if .Values.analyzer.database.existingSecret -}}
  {{- $_ := set $cases "database_url_file" "/run/secrets/laggard-database/url" -}}
{{- end -}}
{{- if .Values.probes.enabled -}}
  {{- $_ := set $cases "probe_command" (include "laggard.probeCommand" . | fromJsonArray) -}}
  {{- $_ := set $kubernetes "probe_namespace" .Values.probes.namespace -}}
{{- end -}}

{{- $config := dict "server" $server "access" $access "cases" $cases -}}
{{- if $own.prometheus }}{{ $_ := set $config "prometheus" (deepCopy $cluster) }}{{ end -}}
{{- if .Values.scheduler.enabled }}{{ $_ := set $config "schedulers" (dict "kubernetes" $kubernetes) }}{{ end -}}
{{- $config = mergeOverwrite $config $own -}}
{{- if $accounts }}{{ $_ := set $config.access.kubernetes "service_accounts" $accounts }}{{ end -}}

{{- $text := "" -}}
{{- range $name := keys $config | sortAlpha | concat (list "server" "access") | uniq -}}
  {{- with get $config $name }}{{ $text = include "laggard.tomlTable" (list $name .) | print $text }}{{ end -}}
{{- end -}}
{{- trim $text -}}
{{- end -}}

{{/*
Takes a table's name and its dict. Helm's toToml would write a values file's 4 as 4.0, which is no count.
A JSON scalar, or a list of them, is also TOML.
*/}}
{{- define "laggard.tomlTable" -}}
{{- $name := first . -}}
{{- $lines := list -}}
{{- $children := "" -}}
{{- range $key, $value := last . -}}
  {{- $key = regexMatch "^[A-Za-z0-9_-]+$" $key | ternary $key (toJson $key) -}}
  {{- if kindIs "map" $value -}}
    {{- $children = include "laggard.tomlTable" (list (printf "%s.%s" $name $key) $value) | print $children -}}
  {{- else if not (kindIs "invalid" $value) -}}
    {{- $lines = printf "%s = %s\n" $key (toRawJson $value) | append $lines -}}
  {{- end -}}
{{- end -}}
{{- if or $lines (not $children) }}{{ printf "[%s]\n%s\n" $name (join "" $lines) }}{{ end -}}
{{- $children -}}
{{- end -}}

{{/*
Generated secrets. An upgrade keeps those that the cluster has. Each is drawn once and noted in .Values,
the only state that templates share, so that all its users see the same one.
*/}}

{{/* The data of the tokens' Secret, as JSON. */}}
{{- define "laggard.tokens" -}}
{{- if not .Values.generatedTokens -}}
  {{- $data := (lookup "v1" "Secret" .Release.Namespace (include "laggard.tokensSecret" .)).data | default dict -}}
  {{- range list "agent" "operator" "reader" -}}
    {{- $_ := set $data . (get $data . | default (randAlphaNum 32 | b64enc)) -}}
  {{- end -}}
  {{- $_ := set .Values "generatedTokens" (pick $data "agent" "operator" "reader") -}}
{{- end -}}
{{- toJson .Values.generatedTokens -}}
{{- end -}}

{{/* The wildcard covers each replica's Service, so that scaling needs no new certificate. */}}
{{- define "laggard.certificateNames" -}}
{{- concat (list (include "laggard.host" .) (printf "*.%s.svc" .Release.Namespace) "localhost") (.Values.tls.extraNames | default list) | join "," -}}
{{- end -}}

{{/* The data of the certificate's Secret, as JSON. It is made anew when its names change. */}}
{{- define "laggard.certificate" -}}
{{- if not .Values.generatedCertificate -}}
  {{- $names := include "laggard.certificateNames" . -}}
  {{- $stored := lookup "v1" "Secret" .Release.Namespace (include "laggard.tlsSecret" .) -}}
  {{- $data := $stored.data -}}
  {{- if ne (dig "metadata" "annotations" "laggard/names" "" $stored) $names -}}
    {{- $ca := genCA "Laggard's authority" 3650 -}}
    {{- $signed := genSignedCert "Laggard's analyzer" (list "127.0.0.1") (splitList "," $names | concat list) 3650 $ca -}}
    {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) -}}
  {{- end -}}
  {{- $_ := set .Values "generatedCertificate" $data -}}
{{- end -}}
{{- toJson .Values.generatedCertificate -}}
{{- end -}}

{{/* Not empty if the chart makes the certificate. */}}
{{- define "laggard.makesCertificate" -}}
{{- if and .Values.analyzer.enabled .Values.tls.enabled (not .Values.tls.existingSecret) }}true{{ end -}}
{{- end -}}

{{/* The PEM certificates that clients of the analyzer trust, if any. */}}
{{- define "laggard.ca" -}}
{{- if include "laggard.makesCertificate" . -}}
{{- get (include "laggard.certificate" . | fromJson) "ca.crt" | b64dec -}}
{{- end -}}
{{- .Values.tls.ca | default "" -}}
{{- end -}}

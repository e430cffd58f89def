{{/*
The routers' keys, as a JSON map in the form of `env`. They come from `auth` or from `env` itself, and
everything that asks whether there are keys asks here.
*/}}
{{- define "transom.keys" -}}
{{- $auth := .Values.auth }}{{ $keys := dict -}}
{{- range include "transom.workloads" . | fromJsonArray -}}
  {{- if eq .role "router" -}}
    {{- range $variable, $value := pick (.env | default dict) "TRANSOM_API_KEY" "TRANSOM_ADMIN_KEY" -}}
      {{- if not (kindIs "invalid" $value) }}{{ $_ := set $keys $variable $value }}{{ end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range list (list "TRANSOM_API_KEY" "apiKeys" "api-keys") (list "TRANSOM_ADMIN_KEY" "adminKey" "admin-key") -}}
  {{- $variable := index . 0 }}{{ $name := index . 1 }}{{ $key := index . 2 -}}
  {{- $given := get $auth $name }}{{ $secret := get $auth (print $name "Secret") -}}
  {{- if gt (list $given $secret (hasKey $keys $variable) | compact | len) 1 -}}
    {{- fail (printf "set only one of auth.%s, auth.%sSecret and env.%s" $name $name $variable) -}}
  {{- end -}}
  {{- if or $given $secret -}}
    {{- $_ := set $keys $variable (dict "secretKeyRef" (dict "name" ($secret | default (include "transom.name" $)) "key" $key)) -}}
  {{- end -}}
{{- end -}}
{{- if and $auth.adminKey (has $auth.adminKey ($auth.apiKeys | default list)) -}}
  {{- fail "auth.adminKey must differ from each of auth.apiKeys" -}}
{{- end -}}
{{- if and (include "transom.exposure" .) (not (hasKey $keys "TRANSOM_API_KEY")) (not $auth.open) -}}
  {{- fail (printf "%s would open the API to anyone: set auth.apiKeys or auth.apiKeysSecret, or auth.open if that is meant" (include "transom.exposure" .)) -}}
{{- end -}}
{{- toJson $keys -}}
{{- end }}

{{/* The value that exposes the routers outside the cluster, or nothing. */}}
{{- define "transom.exposure" -}}
{{- $type := .Values.service.type | default "ClusterIP" -}}
{{- if .Values.ingress.enabled }}ingress.enabled{{ else if ne $type "ClusterIP" }}service.type={{ $type }}{{ end -}}
{{- end }}

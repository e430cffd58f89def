{{- with .Values.ingress }}
{{- if .enabled }}
{{- $paths := dict "/v1" "Prefix" "/anthropic" "Prefix" "/tokenize" "Exact" "/detokenize" "Exact" "/" "Exact" "/page" "Prefix" }}
{{- /* ingress-nginx refuses a dot in a path of the other types. */}}
{{- $_ := set $paths "/openapi.json" "ImplementationSpecific" }}
{{- if hasKey (include "transom.keys" $ | fromJson) "TRANSOM_ADMIN_KEY" }}{{ $_ := set $paths "/status" "Exact" }}{{ end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "transom.metadata" (dict "root" $) | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: {{ list .host | compact | toJson }}, secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - http:
        paths:
          {{- range $path, $type := $paths }}
          - path: {{ $path }}
            pathType: {{ $type }}
            backend:
              service: {name: {{ include "transom.name" $ | quote }}, port: {name: http}}
          {{- end }}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $name := include "transom.name" . }}
{{- $release := include "transom.selector" . | fromYaml }}
{{- $routers := dict "matchLabels" (merge (dict "app.kubernetes.io/component" "router") $release) }}
{{- $isWorker := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "prefill" "decode" "encoder" "mooncake") }}
{{- $workers := dict "matchLabels" $release "matchExpressions" (list $isWorker) }}
{{- $scrapers := .Values.networkPolicy.metricsFrom | default list }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "transom.metadata" (dict "root" . "name" (print $name "-workers")) | nindent 2 }}
spec:
  podSelector: {{ toJson $workers }}
  policyTypes: [Ingress]
  ingress:
    - from: # NCCL and Mooncake choose their own ports
        - podSelector: {{ toJson $workers }}
    - from: {{ prepend $scrapers (dict "podSelector" $routers) | toJson }}
      ports: [{port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "transom.metadata" (dict "root" . "name" (print $name "-router")) | nindent 2 }}
spec:
  podSelector: {{ toJson $routers }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.apiFrom }}
      from: {{ concat . $scrapers (list (dict "podSelector" (dict "matchLabels" $release))) | toJson }}
      {{- end }}
    {{- with $scrapers }}
    - ports: [{port: 8001}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}

{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "transom.metadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{ include "transom.selector" $ | fromYaml | toJson }}
  podTargetLabels: [app.kubernetes.io/instance, transom/group]
  podMetricsEndpoints:
    - {port: http, interval: {{ .interval }}}
{{- end }}
{{- end }}
{{- with $alerts := .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $text := $.Files.Get "monitoring/alerts.yaml" | replace "$scope" (include "transom.scope" $) }}
{{- $rules := $text | replace "$firstTokenSeconds" (toString .firstTokenSeconds) | fromYaml }}
{{- range .disabled }}
{{- if not (hasKey $rules .) }}{{ fail (printf "monitoring.alerts.disabled: %s is not one of %s" . (keys $rules | sortAlpha | join ", ")) }}{{ end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "transom.metadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  groups:
    - name: transom
      rules:
        {{- range $name, $rule := $rules }}
        {{- if not (has $name $alerts.disabled) }}
        - alert: {{ $name }}
          expr: {{ quote $rule.expr }}
          for: {{ $rule.for }}
          labels: {severity: {{ $rule.severity }}, namespace: {{ quote $.Release.Namespace }}, release: {{ quote $.Release.Name }}}
          annotations: {summary: {{ quote $rule.summary }}}
        {{- end }}
        {{- end }}
{{- end }}
{{- end }}

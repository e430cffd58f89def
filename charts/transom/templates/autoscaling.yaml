{{- $queries := .Files.Get "monitoring/autoscaling.yaml" | fromYaml }}
{{- range $w := include "transom.workloads" . | fromJsonArray }}
{{- if $w.autoscaling.enabled }}
{{- if gt (int $w.autoscaling.minReplicas) (int $w.autoscaling.maxReplicas) }}
{{- fail (printf "%s: autoscaling.minReplicas is over maxReplicas" $w.group) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "transom.metadata" (dict "root" $ "name" $w.name) | nindent 2 }}
spec:
  scaleTargetRef: {{ pick $w "apiVersion" "kind" "name" | toJson }}
  minReplicaCount: {{ int $w.autoscaling.minReplicas }}
  maxReplicaCount: {{ int $w.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ int $.Values.keda.scaleDownSeconds }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling needs keda.prometheusUrl" $.Values.keda.prometheusUrl | quote }}
        query: {{ get $queries $w.role | replace "$scope" (printf "%s, transom_group=%q" (include "transom.scope" $) $w.group) | quote }}
        threshold: {{ quote $w.autoscaling.target }}
        ignoreNullValues: "false" # missing series must not read as an idle fleet
{{- end }}
{{- end }}

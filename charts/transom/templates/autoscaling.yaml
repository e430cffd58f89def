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
    {{- $release := include "transom.scope" $ }}
    {{- $targets := dict $w.role $w.autoscaling.target }}
    {{- if eq $w.role "decode" }}{{ with float64 $w.autoscaling.tokenSeconds }}{{ $_ := set $targets "tokenSeconds" . }}{{ end }}{{ end }}
    {{- range $signal, $target := $targets }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling needs keda.prometheusUrl" $.Values.keda.prometheusUrl | quote }}
        query: {{ get $queries $signal | replace "$scope" (printf "%s, transom_group=%q" $release $w.group) | replace "$release" $release | replace "$target" (toString $target) | quote }}
        threshold: {{ quote $target }}
        ignoreNullValues: "false" # missing series must not read as an idle fleet
    {{- end }}
{{- end }}
{{- end }}

{{- /* Expands monitoring/dashboard-*.yaml into Grafana's JSON, three panels to a row. */}}
{{- if .Values.monitoring.dashboards.enabled }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $release := print .Release.Namespace "/" .Release.Name }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "transom.metadata" (dict "root" . "name" (print (include "transom.name" .) "-dashboards") "labels" .Values.monitoring.dashboards.labels) | nindent 2 }}
data:
  {{- range $path, $_ := .Files.Glob "monitoring/dashboard-*.yaml" }}
  {{- $board := $.Files.Get $path | replace "$scope" (include "transom.scope" $) | replace "$rate" "$__rate_interval" | fromYaml }}
  {{- $panels := list }}
  {{- range $number, $panel := $board.panels }}
    {{- $targets := list }}
    {{- range $legend, $query := $panel.queries }}
      {{- $targets = append $targets (dict "refId" (print "q" (len $targets)) "datasource" $source "expr" $query "legendFormat" $legend) }}
    {{- end }}
    {{- $panels = append $panels (dict
      "id" (add1 $number) "type" "timeseries" "title" $panel.title "description" ($panel.about | default "")
      "datasource" $source "targets" $targets
      "gridPos" (dict "x" (mul (mod $number 3) 8) "y" (mul (div $number 3) 8) "w" 8 "h" 8)
      "fieldConfig" (dict "defaults" (dict "unit" ($panel.unit | default "short") "min" 0) "overrides" list)
    ) }}
  {{- end }}
  {{- $topic := base $path | trimPrefix "dashboard-" | trimSuffix ".yaml" }}
  {{- /* The sidecar puts all namespaces' files in one folder. */}}
  {{ print $.Release.Namespace "-" $.Release.Name "-" $topic ".json" | quote }}: |
    {{- dict
      "uid" (print "transom-" $topic "-" (sha256sum $release | trunc 12)) "title" (printf "Transom %s (%s)" $topic $release)
      "tags" (list "transom") "schemaVersion" 39 "refresh" "30s" "graphTooltip" 1 "time" (dict "from" "now-1h" "to" "now")
      "templating" (dict "list" (list (dict "name" "datasource" "label" "Prometheus" "type" "datasource" "query" "prometheus")))
      "panels" $panels
    | toPrettyJson | nindent 4 }}
  {{- end }}
{{- end }}

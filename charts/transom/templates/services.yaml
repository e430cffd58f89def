{{- range $w := include "transom.workloads" . | fromJsonArray }}
{{- $labels := pick $w.selector "app.kubernetes.io/component" }}
---
apiVersion: v1
kind: Service
{{- if eq $w.role "router" }}
metadata:
  {{- include "transom.metadata" (dict "root" $ "labels" $labels) | nindent 2 }}
  annotations: {{ toJson $.Values.service.annotations }}
spec:
  type: {{ $.Values.service.type }}
  selector: {{ toJson $w.selector }}
  ports:
    - {name: http, port: {{ int $.Values.service.port }}, targetPort: 8000}
{{- else }}
# Routers watch its EndpointSlices. A LeaderWorkerSet makes a Service with the plain name itself.
metadata:
  {{- include "transom.metadata" (dict "root" $ "name" (print $w.name "-pods") "labels" $labels) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{ merge ($w.isSet | ternary (dict "leaderworkerset.sigs.k8s.io/worker-index" "0") dict) $w.selector | toJson }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- end }}
{{- end }}

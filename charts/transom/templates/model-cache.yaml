{{- with .Values.modelCache }}
{{- if and .claim.enabled (not .volume) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "transom.metadata" (dict "root" $ "name" (print (include "transom.name" $) "-models")) | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: {{ toJson .claim.accessModes }}
  {{- with .claim.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .claim.size }}}
{{- end }}
{{- end }}

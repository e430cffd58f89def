{{- $router := print (include "transom.name" .) "-router" }}
{{- range list $router (print (include "transom.name" .) "-worker") }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "transom.metadata" (dict "root" $ "name" .) | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "transom.metadata" (dict "root" . "name" $router) | nindent 2 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "transom.metadata" (dict "root" . "name" $router) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $router }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $router }}, namespace: {{ quote .Release.Namespace }}}

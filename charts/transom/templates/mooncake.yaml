{{- if .Values.mooncake.enabled }}
{{- $name := print (include "transom.name" .) "-mooncake" }}
{{- $own := dict "app.kubernetes.io/component" "mooncake" }}
{{- $selector := include "transom.selector" . | fromYaml | merge (deepCopy $own) }}
{{- $settings := mergeOverwrite (deepCopy .Values.pods) (deepCopy .Values.mooncake) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "transom.metadata" (dict "root" . "name" $name "labels" $own) | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # two masters would split the cache
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ merge dict $selector ($settings.labels | default dict) | toJson }}
      annotations: {{ toJson $settings.annotations }}
    spec:
      {{- include "transom.placement" (dict "root" . "settings" $settings) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 2 # it has nothing to save
      containers:
        - name: master
          {{- include "transom.image" (dict "root" . "variant" .Values.device) | nindent 10 }}
          command: [mooncake_master, --rpc_port=50051]
          ports:
            - {name: rpc, containerPort: 50051}
          readinessProbe:
            tcpSocket: {port: rpc}
            periodSeconds: 2
          resources: {{ toJson $settings.resources }}
          securityContext: {{ toJson $settings.securityContext }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "transom.metadata" (dict "root" . "name" $name "labels" $own) | nindent 2 }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - {name: rpc, port: 50051, targetPort: rpc}
{{- end }}

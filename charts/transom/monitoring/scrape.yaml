# For a Prometheus that has neither the operator nor a job for prometheus.io annotations.
scrape_configs:
  - job_name: transom
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name, __meta_kubernetes_pod_container_port_name]
        regex: transom;http
      - {action: labelmap, regex: __meta_kubernetes_pod_label_(app_kubernetes_io_instance|transom_group)}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}

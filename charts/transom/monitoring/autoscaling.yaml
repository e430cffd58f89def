# Each is a sum over a group's pods. KEDA divides it by the role's target to get the number of replicas.
router: sum(avg_over_time(transom_requests_in_progress{$scope}[1m]))
prefill: sum(avg_over_time(transom_prompt_backlog_seconds{$scope}[1m]))
decode: >-
  sum(sum by (pod) (transom_kv_pages{$scope, pool="full", state="pinned"})
  / (sum by (pod) (transom_kv_pages{$scope, pool="full"}) > 0))
encoder: sum(avg_over_time(transom_encoder_jobs{$scope}[1m]))

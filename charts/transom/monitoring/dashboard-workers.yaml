panels:
  - title: Running requests
    queries:
      "{{pod}}": sum by (pod) (transom_running_requests{$scope})
  - title: Waiting requests
    queries:
      "{{pod}}": sum by (pod) (transom_waiting_requests{$scope})
  - title: Tokens computed a second
    queries:
      "{{pod}}": sum by (pod) (rate(transom_computed_tokens_total{$scope}[$rate]))

  - title: Steps a second
    queries:
      "{{pod}}": sum by (pod) (rate(transom_steps_total{$scope}[$rate]))
  - title: Steps replayed
    about: The share of steps that ran as a recorded graph. The rest launch their kernels one by one.
    unit: percentunit
    queries:
      "{{pod}}": sum by (pod) (rate(transom_replayed_steps_total{$scope}[$rate])) / sum by (pod) (rate(transom_steps_total{$scope}[$rate]))
  - title: Workers by transport
    about: How they have read their peers' memory. GPU memory should not travel by TCP.
    queries:
      "{{memory}} by {{transport}}": sum by (memory, transport) (transom_kv_transport{$scope})

  - title: MTP drafts accepted
    unit: percentunit
    queries:
      accepted: sum(rate(transom_accepted_tokens_total{$scope}[$rate])) / sum(rate(transom_drafted_tokens_total{$scope}[$rate]))
  - title: Expert balance
    about: The mean load over the highest. 1 is even.
    queries:
      "{{transom_group}}, over {{over}}": avg by (transom_group, over) (transom_expert_balance{$scope})
  - title: Encoders busy
    unit: percentunit
    queries:
      "{{pod}}": sum by (pod) (rate(transom_encoder_busy_seconds_total{$scope}[$rate]))

  - title: Encoders' jobs
    queries:
      "{{pod}}": sum by (pod) (transom_encoder_jobs{$scope})
  - title: Media a second
    queries:
      "inspected: {{outcome}}": sum by (outcome) (rate(transom_media_inspections_total{$scope}[$rate]))
      "embedding cache: {{result}}": sum by (result) (rate(transom_embedding_cache_lookups_total{$scope}[$rate]))

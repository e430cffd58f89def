panels:
  - title: Hit rate
    about: Prompt tokens whose prefill was skipped, by the tier of their full KV.
    unit: percentunit
    queries:
      all: sum(rate(transom_cached_tokens_total{$scope}[$rate])) / sum(rate(transom_prompt_tokens_total{$scope}[$rate]))
      "{{tier}}": >-
        sum by (tier) (rate(transom_hit_tokens_total{$scope}[$rate]))
        / scalar(sum(rate(transom_prompt_tokens_total{$scope}[$rate])))
  - title: Misses
    about: Requests that found full KV without its window, or another hit than their router predicted.
    unit: reqps
    queries:
      "window, {{remedy}}": sum by (remedy) (rate(transom_window_misses_total{$scope}[$rate]))
      mispredicted: sum(rate(transom_mispredicted_requests_total{$scope}[$rate]))
  - title: Tokens a second computed for want of a window
    queries:
      again: sum(rate(transom_window_lost_tokens_total{$scope}[$rate]))
      in rebuilds: sum(rate(transom_rebuilt_tokens_total{$scope}[$rate]))

  - title: Device pools in use
    about: Pages that running requests hold. Decoders scale on the full pool's.
    unit: percentunit
    queries:
      "{{transom_group}} {{pool}}": >-
        sum by (transom_group, pool) (transom_kv_pages{$scope, state="pinned"})
        / (sum by (transom_group, pool) (transom_kv_pages{$scope}) > 0)
  - title: Device pools filled
    unit: percentunit
    queries:
      "{{transom_group}} {{pool}}": >-
        sum by (transom_group, pool) (transom_kv_pages{$scope, state!="free"})
        / (sum by (transom_group, pool) (transom_kv_pages{$scope}) > 0)
  - title: Host pools filled
    unit: percentunit
    queries:
      "{{transom_group}} {{pool}}": >-
        sum by (transom_group, pool) (transom_host_kv_pages{$scope, state!="free"})
        / (sum by (transom_group, pool) (transom_host_kv_pages{$scope}) > 0)

  - title: KV moved
    unit: Bps
    queries:
      prefill to decode: sum(rate(transom_transferred_bytes_total{$scope}[$rate]))
      "store {{direction}}": sum by (direction) (rate(transom_store_bytes_total{$scope}[$rate]))
  - title: Hand-overs
    unit: reqps
    queries:
      "{{outcome}}": sum by (outcome) (rate(transom_handovers_total{$scope}[$rate]))
  - title: Store faults a second
    queries:
      "failed {{direction}}s": sum by (direction) (rate(transom_store_failures_total{$scope}[$rate]))
      missing pages: sum(rate(transom_store_missing_pages_total{$scope}[$rate]))
      abandoned fetches: sum(rate(transom_store_abandoned_fetches_total{$scope}[$rate]))

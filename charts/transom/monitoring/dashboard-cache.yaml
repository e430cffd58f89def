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

  - title: Taken by running requests
    about: The share of KV memory, and of --max-running. Decoders scale on the greater.
    unit: percentunit
    queries:
      "{{transom_group}} {{limit}}": avg by (transom_group, limit) (transom_occupancy{$scope})
  - title: Device memory filled
    about: Frames that hold a page, and the share of all frames that each kind's pages fill. A warm cache is full.
    unit: percentunit
    queries:
      "{{transom_group}}": >-
        sum by (transom_group) (transom_kv_frames{$scope, state!="free"})
        / (sum by (transom_group) (transom_kv_frames{$scope}) > 0)
      "{{transom_group}}, {{pool}} pages": >-
        sum by (transom_group, pool) (
        transom_kv_pages{$scope, state!="free"} / ignoring (state) group_left transom_kv_pages_per_frame{$scope})
        / on (transom_group) group_left () (sum by (transom_group) (transom_kv_frames{$scope}) > 0)
  - title: Host memory filled
    unit: percentunit
    queries:
      "{{transom_group}}": >-
        sum by (transom_group) (transom_host_kv_frames{$scope, state!="free"})
        / (sum by (transom_group) (transom_host_kv_frames{$scope}) > 0)
      "{{transom_group}}, {{pool}} pages": >-
        sum by (transom_group, pool) (
        transom_host_kv_pages{$scope, state!="free"} / ignoring (state) group_left transom_kv_pages_per_frame{$scope})
        / on (transom_group) group_left () (sum by (transom_group) (transom_host_kv_frames{$scope}) > 0)

  - title: Returning tokens missed
    about: Of the prompt tokens that a worker had held before, those that it computed again. It rises under overload.
    unit: percentunit
    queries:
      "{{transom_group}}": >-
        sum by (transom_group) (rate(transom_returning_missed_tokens_total{$scope}[$rate]))
        / clamp_min(sum by (transom_group) (rate(transom_returning_tokens_total{$scope}[$rate])), 1e-9)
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

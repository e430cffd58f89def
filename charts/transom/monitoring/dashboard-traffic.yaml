# Each query is listed under its legend. $scope selects the release, and $rate is Grafana's rate interval.
panels:
  - title: Requests
    unit: reqps
    queries:
      "{{outcome}}": sum by (outcome) (rate(transom_requests_total{$scope}[$rate]))
  - title: Tokens a second
    queries:
      prompt: sum(rate(transom_prompt_tokens_total{$scope}[$rate]))
      output: sum(rate(transom_generated_tokens_total{$scope}[$rate]))
  - title: Ready workers
    about: As the router that sees the fewest counts them.
    queries:
      "{{role}}": min by (role) (transom_ready_workers{$scope})

  - title: Time to first token
    unit: s
    queries:
      median: histogram_quantile(0.5, sum by (le) (rate(transom_time_to_first_token_seconds_bucket{$scope}[$rate])))
      p95: histogram_quantile(0.95, sum by (le) (rate(transom_time_to_first_token_seconds_bucket{$scope}[$rate])))
  - title: Time between tokens
    unit: s
    queries:
      median: histogram_quantile(0.5, sum by (le) (rate(transom_inter_token_seconds_bucket{$scope}[$rate])))
      p99: histogram_quantile(0.99, sum by (le) (rate(transom_inter_token_seconds_bucket{$scope}[$rate])))
  - title: Queue time, p95
    about: From when a worker could take a request until it has pages and a turn.
    unit: s
    queries:
      "{{transom_group}}": histogram_quantile(0.95, sum by (le, transom_group) (rate(transom_queue_seconds_bucket{$scope}[$rate])))

  - title: Requests in progress
    queries:
      all: sum(transom_requests_in_progress{$scope})
      before their first token: max(transom_queued_requests{$scope})
  - title: Queued prompts for each worker
    about: Predicted computing time. Prefill groups scale on it.
    unit: s
    queries:
      "{{transom_group}}": avg by (transom_group) (transom_prompt_backlog_seconds{$scope})
  - title: Streams moved or paused
    unit: reqps
    queries:
      "{{cause}}": sum by (cause) (rate(transom_migrations_total{$scope}[$rate]))
      preempted: sum(rate(transom_preemptions_total{$scope}[$rate]))

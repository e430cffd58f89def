# Each is a sum over a group's pods. KEDA divides it by the role's target to get the number of replicas.
router: sum(avg_over_time(transom_requests_in_progress{$scope}[1m]))
prefill: sum(avg_over_time(transom_prompt_backlog_seconds{$scope}[1m]))
decode: sum(max by (pod) (transom_occupancy{$scope}))
encoder: sum(avg_over_time(transom_encoder_jobs{$scope}[1m]))

# The decoders' second trigger, divided by tokenSeconds: the median time between tokens, once for each busy decoder.
# It asks for at most a decoder for each 32 requests, since smaller batches are hardly quicker, and a model that
# cannot meet the goal would take every replica. $release has the routers.
tokenSeconds: >-
  clamp_max(
  (histogram_quantile(0.5, sum by (le) (rate(transom_inter_token_seconds_bucket{$release}[1m]))) > 0)
  * count(max by (pod) (avg_over_time(transom_running_requests{$scope}[1m])) > 0),
  scalar(sum(avg_over_time(transom_running_requests{$scope}[1m]))) / 32 * $target)
  or vector(0)

# A hybrid model on one GPU of 24 GB. Pods cannot share a GPU, so the decoder prefills too.
# With a second GPU, set prefill.enabled. Gemma is gated, so set hub.token or hub.tokenSecret.
# It serves text. For images too, set encoder.enabled, and encoder.device to cpu.
model: google/gemma-3-4b-it
device: cuda
prefill:
  enabled: false
workers:
  args:
    host-kv-memory: 0 # it would help only if it were larger than the GPU's 11 GiB of KV
  surge: false
  resources:
    requests: {cpu: 2, memory: 12Gi}

# gpt-oss-20b on one GPU of 24 GB or more. Its weights take 13 GiB, which leaves 6 GiB of KV on 24 GB.
# Pods cannot share a GPU, so the decoder prefills too. With a second GPU, set prefill.enabled.
model: openai/gpt-oss-20b
device: cuda
prefill:
  enabled: false
workers:
  args:
    host-kv-memory: 16GiB # it helps only if it is larger than the GPU's KV, so raise it on a larger GPU
  surge: false
  resources:
    requests: {cpu: 2, memory: 28Gi}
    limits: {memory: 28Gi}

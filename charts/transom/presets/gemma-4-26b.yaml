# Gemma 4 26B-A4B, with images, on one GPU of 80 GB. Its weights take 47 GiB, which leaves 26 GiB of KV.
# Pods cannot share a GPU, so the decoder prefills too, and the encoder runs on CPUs.
# With a second GPU, set prefill.enabled, or set encoder.device to cuda.
model: google/gemma-4-26B-A4B-it
device: cuda
pods:
  startupSeconds: 3600
prefill:
  enabled: false
workers:
  args:
    host-kv-memory: 64GiB # over twice the GPU's KV
  surge: false
  resources:
    requests: {cpu: 2, memory: 80Gi}
    limits: {memory: 80Gi}
encoder:
  enabled: true # text alone needs none
  device: cpu
  args:
    threads: 8
  resources:
    requests: {cpu: 8, memory: 12Gi}
    limits: {memory: 12Gi}

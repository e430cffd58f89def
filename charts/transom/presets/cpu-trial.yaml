# SmolLM2-135M on any cluster with 2 spare cores and 5 GiB, handing over even short prompts.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
workers:
  args:
    kv-memory: 512MiB
    threads: 2
    local-prefill-tokens: 0
  sharedMemory: 256Mi
  resources:
    requests: {cpu: 500m, memory: 1536Mi}
    limits: {memory: 3Gi}

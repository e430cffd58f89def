# MiMo-V2.5 on 13 GPUs of 141 GB: two prefillers and a decoder of 4 GPUs each, and an encoder.
# It needs RDMA under the name that your device plugin gives it.
# An upgrade needs as many again, unless pods.surge is false.
model: XiaomiMiMo/MiMo-V2.5
device: cuda
modelCache:
  claim: {enabled: true, size: 400Gi}
pods:
  startupSeconds: 7200
workers:
  tp: 4
  args:
    host-kv-memory: 384GiB # about twice the GPUs' KV
  sharedMemory: 16Gi
  rdma: {rdma/ib: 1} # for another name, set this one to 0 beside it
  resources:
    requests: {cpu: 16, memory: 544Gi}
router:
  resources:
    requests: {cpu: 1, memory: 2Gi}
prefill:
  groups:
    short: {bucket: 0-64K}
    long: {bucket: 64K-}
encoder:
  enabled: true
  resources:
    requests: {cpu: 8, memory: 32Gi}
mooncake:
  enabled: true
  memoryPerWorker: 96GiB

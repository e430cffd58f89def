# MiMo-V2.5-Pro on four machines of 8 GPUs of 141 GB: a prefiller and a decoder of two machines each.
# It needs LeaderWorkerSet, and RDMA under the name that your device plugin gives it.
# An upgrade replaces a worker in place, so scale each role to two before one.
model: XiaomiMiMo/MiMo-V2.5-Pro
device: cuda
modelCache:
  claim: {enabled: true, size: 1200Gi}
pods:
  startupSeconds: 14400
workers:
  tp: 8
  dp: 2
  nodes: 2
  args:
    host-kv-memory: 1600GiB # over both machines; about twice the GPUs' KV
  sharedMemory: 32Gi
  rdma: {rdma/ib: 1} # for another name, set this one to 0 beside it
  resources:
    requests: {cpu: 32, memory: 1120Gi}
router:
  resources:
    requests: {cpu: 1, memory: 2Gi}
mooncake:
  enabled: true
  memoryPerWorker: 384GiB

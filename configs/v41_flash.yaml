# The text model of DeepSeek-V4.1-Flash. The train section is a starting point, not DeepSeek's.
model:
  vocab_size: 129280
  d_model: 5120
  num_layers: 40
  block: single_pass
  attention:
    kind: cross_layer
    num_heads: 64
    head_dim: 512
    rope_dim: 64
    query_rank: 1280
    output_groups: 8
    output_rank: 1024
    window: 128
    indexer: {num_heads: 32, head_dim: 128, top_k: 512}
    ratios:
      [0, 0, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2,
       1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
    kv_layers: [2, 8, 14, 20]
    index_layers: [2, 8, 14, 20, 24, 28, 32, 36]
    candidates: {layer: 20, blocks: 2048, size: 8}
  engram: {layers: [1, 14], buckets: 16000000, token_classes: 99092}
  router: {preset: deepseek_v4, num_experts: 384, scale: 1.5}
  d_expert: 2304
  shared_experts: 1
  swiglu_limit: 10
  hyper_connections: {streams: 4}
  norm_eps: 1e-20
train:
  steps: 100000
  batch_size: 256
  seq_len: 4096
  learning_rate: 2e-4
  dtype: bfloat16
  remat: true

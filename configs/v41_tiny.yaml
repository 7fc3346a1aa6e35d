# DeepSeek-V4.1 with every part, small enough for a laptop.
model:
  d_model: 96
  num_layers: 4
  block: single_pass
  attention:
    kind: cross_layer
    num_heads: 4
    head_dim: 32
    rope_dim: 16
    query_rank: 64
    output_groups: 2
    output_rank: 48
    window: 8 # Short, so that a model this small has to read its entries.
    indexer: {num_heads: 2, head_dim: 32, top_k: 8}
    compressed_rope: {theta: 10000}
    ratios: [2, 2, 1, 1]
    kv_layers: [0, 2]
    index_layers: [0, 2, 3]
    candidates: {layer: 2, blocks: 8, size: 4}
  engram: {layers: [1], buckets: 2000, num_heads: 2, head_dim: 16}
  router: {preset: deepseek_v4, num_experts: 8, top_k: 2}
  d_expert: 96
  shared_experts: 1
  swiglu_limit: 10
  hyper_connections: {streams: 4}
train:
  steps: 1000
  batch_size: 4
  seq_len: 256
  learning_rate: 3e-3
  eval_every: 250
  checkpoint_every: 250

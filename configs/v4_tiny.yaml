# DeepSeek-V4 with every part, small enough for a laptop.
model:
  d_model: 96
  num_layers: 3
  attention:
    kind: sparse
    num_heads: 4
    head_dim: 32
    rope_dim: 16
    query_rank: 64
    output_groups: 2
    output_rank: 48
    window: 8 # Short, so that a model this small has to read its entries.
    heavy_ratio: 8
    indexer: {num_heads: 2, head_dim: 32, top_k: 8, loss: 1.0, target: joint}
    compressed_rope: {theta: 10000}
  attention_prefix: [window]
  attention_cycle: [sparse, heavy]
  router: {preset: deepseek_v4, num_experts: 8, top_k: 2}
  d_expert: 96
  shared_experts: 1
  hash_layers: 1
  swiglu_limit: 10
  hyper_connections: {streams: 4}
  mtp: true
  mtp_loss: 0.3
train:
  steps: 1000
  batch_size: 4
  seq_len: 256
  learning_rate: 3e-3
  eval_every: 250
  checkpoint_every: 250

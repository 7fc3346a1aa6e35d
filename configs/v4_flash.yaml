# DeepSeek-V4-Flash at its published size. The train section is a starting point, not DeepSeek's.
model:
  vocab_size: 129280
  d_model: 4096
  num_layers: 43
  attention:
    kind: sparse
    num_heads: 64
    head_dim: 512
    rope_dim: 64
    query_rank: 1024
    output_groups: 8
    output_rank: 1024
    window: 128
    indexer: {num_heads: 64, head_dim: 128, top_k: 512}
  attention_prefix: [window, window]
  attention_cycle: [sparse, heavy]
  router: {preset: deepseek_v4, num_experts: 256, scale: 1.5}
  d_expert: 2048
  shared_experts: 1
  hash_layers: 3
  swiglu_limit: 10
  hyper_connections: {streams: 4}
  mtp: true
train:
  steps: 100000
  batch_size: 256
  seq_len: 4096
  learning_rate: 2e-4
  dtype: bfloat16
  remat: true

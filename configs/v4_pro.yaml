# DeepSeek-V4-Pro at its published size. The train section is a starting point, not DeepSeek's.
model:
  vocab_size: 129280
  d_model: 7168
  num_layers: 61
  attention:
    kind: sparse
    num_heads: 128
    head_dim: 512
    rope_dim: 64
    query_rank: 1536
    output_groups: 16
    output_rank: 1024
    window: 128
    indexer: {num_heads: 64, head_dim: 128, top_k: 1024}
  attention_prefix: [heavy, heavy]
  attention_cycle: [sparse, heavy]
  router: {preset: deepseek_v4, num_experts: 384, scale: 2.5}
  d_expert: 3072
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

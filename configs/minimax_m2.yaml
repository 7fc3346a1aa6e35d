# MiniMax-M2 at its published size. The train section is a starting point, not MiniMax's.
model:
  vocab_size: 200064
  d_model: 3072
  num_layers: 62
  attention:
    num_heads: 48
    num_kv_heads: 8
    head_dim: 128
    rope_dim: 64
    qk_norm: all_heads
    rope: {theta: 5000000}
  router: {preset: deepseek_v3, groups: null, scale: 1}
  d_expert: 1536
train:
  steps: 100000
  batch_size: 256
  seq_len: 4096
  learning_rate: 2e-4
  dtype: bfloat16
  remat: true

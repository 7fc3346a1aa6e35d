# Hy3-preview at its published size, without its MTP layer. The train section is a starting point.
model:
  vocab_size: 120832
  d_model: 4096
  num_layers: 80
  attention: {num_heads: 64, num_kv_heads: 8, head_dim: 128, qk_norm: true, rope: {theta: 11158840}}
  router: {preset: deepseek_v3, num_experts: 192, groups: null, scale: 2.826}
  d_expert: 1536
  shared_experts: 1
  dense_layers: [0]
  d_dense: 13312
  norm_eps: 1e-5
train:
  steps: 100000
  batch_size: 256
  seq_len: 4096
  learning_rate: 2e-4
  dtype: bfloat16
  remat: true

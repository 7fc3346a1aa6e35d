# Qwen3-30B-A3B at its published size. The train section is a starting point, not Qwen's.
model:
  vocab_size: 151936
  d_model: 2048
  num_layers: 48
  attention:
    num_heads: 32
    num_kv_heads: 4
    head_dim: 128
    qk_norm: true
    rope: {theta: 1000000}
  router: {num_experts: 128, top_k: 8, expert_loss: 0.001}
  d_expert: 768
train:
  steps: 100000
  batch_size: 32
  seq_len: 4096
  learning_rate: 1e-4
  dtype: bfloat16
  remat: true

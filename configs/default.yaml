# A small byte-level MoE that trains in minutes on a laptop. Other configs start from these values.
model:
  d_model: 128
  num_layers: 4
  attention: {num_heads: 2, num_kv_heads: 1, head_dim: 64, qk_norm: true}
  router: {num_experts: 8, top_k: 2, expert_loss: 0.01}
  d_expert: 128
train:
  steps: 1500
  batch_size: 8
  seq_len: 128
  learning_rate: 3e-3
  remat: false

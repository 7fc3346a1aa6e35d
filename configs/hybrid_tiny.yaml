# Qwen3.5's pattern, small enough for a laptop: three layers of Gated DeltaNet, then attention.
model:
  d_model: 128
  num_layers: 4
  attention: {num_heads: 2, num_kv_heads: 1, head_dim: 64, qk_norm: zero_centered, output_gate: true}
  recurrent: {kind: gated_deltanet, num_heads: 2, key_dim: 32, value_dim: 64}
  attention_cycle: [gated_deltanet, gated_deltanet, gated_deltanet, grouped]
  router: {num_experts: 8, top_k: 2, expert_loss: 0.01}
  d_expert: 96
  shared_experts: 1
  shared_gate: true
  norm: zero_centered
train:
  steps: 1000
  batch_size: 8
  seq_len: 128
  learning_rate: 3e-3
  remat: false

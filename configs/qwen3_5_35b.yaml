# Qwen3.5-35B-A3B's text model at its published size. The train section is a starting point.
model:
  vocab_size: 248320
  d_model: 2048
  num_layers: 40
  attention:
    num_heads: 16
    num_kv_heads: 2
    head_dim: 256
    rope_dim: 64
    rope: {theta: 10000000}
    qk_norm: zero_centered
    output_gate: true
  recurrent: {kind: gated_deltanet, num_heads: 32, num_key_heads: 16}
  attention_cycle: [gated_deltanet, gated_deltanet, gated_deltanet, grouped]
  router: {num_experts: 256, top_k: 8, expert_loss: 0.001}
  d_expert: 512
  shared_experts: 1
  shared_gate: true
  norm: zero_centered
train:
  steps: 100000
  batch_size: 32
  seq_len: 4096
  learning_rate: 1e-4
  dtype: bfloat16
  remat: true

# ERNIE-4.5-21B-A3B at its published size, without MTP. The train section is a starting point.
model:
  vocab_size: 103424
  d_model: 2560
  num_layers: 28
  attention:
    num_heads: 20
    num_kv_heads: 4
    head_dim: 128
    qk_norm: false
    rope: {theta: 500000}
    rope_pairs: adjacent
  router: {num_experts: 64, top_k: 6, bias_update: sign, expert_loss: 0}
  d_expert: 1536
  shared_experts: 2
  dense_layers: [0]
  d_dense: 12288
  norm_eps: 1e-5
  tie_embeddings: true
train:
  steps: 100000
  batch_size: 32
  seq_len: 4096
  learning_rate: 2e-4
  dtype: bfloat16
  remat: true

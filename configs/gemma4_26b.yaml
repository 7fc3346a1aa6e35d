# Gemma 4 26B-A4B's text model at its published size. The train section is a starting point.
model:
  vocab_size: 262144
  d_model: 2816
  num_layers: 30
  block: sandwich
  attention:
    num_heads: 16
    num_kv_heads: 8
    head_dim: 256
    window: 1024
    scale: 1
    qk_norm: true
    value_norm: true
  full_layers: [5, 11, 17, 23, 29]
  full_attention:
    num_heads: 16
    num_kv_heads: 2
    head_dim: 512
    scale: 1
    qk_norm: true
    value_norm: true
    keys_as_values: true
    rope: {theta: 1000000, share: 0.25}
  router: {num_experts: 128, top_k: 8, expert_loss: 0.001}
  d_expert: 704
  d_dense: 2112
  activation: gelu_tanh
  tie_embeddings: true
  embedding_scale: 53.0659966456864 # The root of d_model.
  logit_softcap: 30
train:
  steps: 100000
  batch_size: 256
  seq_len: 4096
  learning_rate: 2e-4
  dtype: bfloat16
  remat: true

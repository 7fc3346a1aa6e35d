# GLM-4.7-Flash at its published size, without its MTP layer. The train section is a starting point.
model:
  vocab_size: 154880
  d_model: 2048
  num_layers: 47
  attention:
    kind: latent
    num_heads: 20
    query_rank: 768
    kv_rank: 512
    head_dim: 192
    value_dim: 256
    rope: {theta: 1000000}
  router: {preset: deepseek_v3, num_experts: 64, top_k: 4, groups: null, scale: 1.8}
  d_expert: 1536
  shared_experts: 1
  dense_layers: [0]
  d_dense: 10240
  norm_eps: 1e-5
train:
  steps: 100000
  batch_size: 32
  seq_len: 4096
  learning_rate: 2e-4
  dtype: bfloat16
  remat: true

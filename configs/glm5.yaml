# GLM-5 at its published size, without its MTP layer. The train section is a starting point.
model:
  vocab_size: 154880
  d_model: 6144
  num_layers: 78
  attention:
    kind: sparse_latent
    num_heads: 64
    query_rank: 2048
    kv_rank: 512
    head_dim: 192
    value_dim: 256
    rope: {theta: 1000000}
    indexer: {num_heads: 32, rope_pairs: adjacent}
  router: {preset: deepseek_v3, groups: null}
  d_expert: 2048
  shared_experts: 1
  dense_layers: [0, 1, 2]
  d_dense: 12288
  norm_eps: 1e-5
train:
  steps: 100000
  batch_size: 256
  seq_len: 16384
  learning_rate: 2e-4
  dtype: bfloat16
  remat: true

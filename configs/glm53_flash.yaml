# GLM-5.3-Flash's text model at its published size, without its MTP layer. The train section is a
# starting point.
model:
  vocab_size: 154880
  d_model: 4096
  num_layers: 45
  attention:
    kind: sparse_latent
    num_heads: 64
    query_rank: 1536
    kv_rank: 512
    head_dim: 256
    rope_dim: 0
    value_dim: 256
    rope: null
    latent_eps: 1e-5
    indexer: {num_heads: 32, pool: 4}
  recurrent: {kind: kda, num_heads: 64, key_dim: 128, value_dim: 128, decay_limit: 5}
  attention_cycle: [kda, kda, kda, sparse_latent]
  router: {preset: deepseek_v3, num_experts: 288, groups: null}
  d_expert: 2048
  shared_experts: 1
  dense_layers: [0, 1, 2]
  d_dense: 12288
  swiglu_limit: 10
  hyper_connections: {streams: 4, head: mean}
  norm_eps: 1e-5
train:
  steps: 100000
  batch_size: 256
  seq_len: 16384
  learning_rate: 2e-4
  dtype: bfloat16
  remat: true

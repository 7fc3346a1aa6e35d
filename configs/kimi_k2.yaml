# Kimi-K2, the text model of K2.5, at its published size. The train section is a starting point.
model:
  vocab_size: 163840
  d_model: 7168
  num_layers: 61
  attention: {kind: latent, num_heads: 64, query_rank: 1536, kv_rank: 512, rope: {theta: 50000}}
  router: {preset: deepseek_v3, num_experts: 384, groups: null, scale: 2.827}
  d_expert: 2048
  shared_experts: 1
  dense_layers: [0]
  d_dense: 18432
train:
  steps: 100000
  batch_size: 256
  seq_len: 4096
  learning_rate: 2e-4
  dtype: bfloat16
  remat: true

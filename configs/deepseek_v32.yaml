# DeepSeek-V3.2 at its published size, without its MTP layer. The train section is a starting point.
model:
  vocab_size: 129280
  d_model: 7168
  num_layers: 61
  attention: {kind: sparse_latent, num_heads: 128, query_rank: 1536, kv_rank: 512}
  router: {preset: deepseek_v3}
  d_expert: 2048
  shared_experts: 1
  dense_layers: [0, 1, 2]
  d_dense: 18432
train:
  steps: 100000
  batch_size: 256
  seq_len: 16384
  learning_rate: 2e-4
  dtype: bfloat16
  remat: true

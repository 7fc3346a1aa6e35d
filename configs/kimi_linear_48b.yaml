# Kimi-Linear-48B-A3B at its published size. The train section is a starting point.
model:
  vocab_size: 163840
  d_model: 2304
  num_layers: 27
  attention: {kind: latent, num_heads: 32, kv_rank: 512, rope: null}
  recurrent: {kind: kda, num_heads: 32}
  attention_prefix: [kda, kda, kda, latent, kda, kda, kda, latent, kda, kda, kda, latent,
                     kda, kda, kda, latent, kda, kda, kda, latent, kda, kda, kda, latent]
  attention_cycle: [kda, kda, latent]
  router: {preset: deepseek_v3, groups: null, scale: 2.446}
  d_expert: 1024
  shared_experts: 1
  dense_layers: [0]
  d_dense: 9216
  norm_eps: 1e-5
train:
  steps: 100000
  batch_size: 32
  seq_len: 4096
  learning_rate: 1e-4
  dtype: bfloat16
  remat: true

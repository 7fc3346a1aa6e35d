# Nemotron-3-Nano-30B-A3B at its published size. The train section is a starting point.
model:
  vocab_size: 131072
  d_model: 2688
  num_layers: 52
  attention: {num_heads: 32, num_kv_heads: 2, head_dim: 128, qk_norm: false, rope: null}
  recurrent: {kind: mamba2, num_heads: 64, num_key_heads: 8}
  # A layer is only Mamba-2, only attention, or ("none") only experts.
  attention_cycle: [mamba2, none, mamba2, none, mamba2, grouped, none, mamba2, none, mamba2, none,
                    mamba2, grouped, none, mamba2, none, mamba2, none, mamba2, grouped, none,
                    mamba2, none, mamba2, none, mamba2, grouped, none, mamba2, none, mamba2, none,
                    mamba2, grouped, none, mamba2, none, mamba2, none, mamba2, none, mamba2,
                    grouped, none, mamba2, none, mamba2, none, mamba2, none, mamba2, none]
  layers_without_ffn: [0, 2, 4, 5, 7, 9, 11, 12, 14, 16, 18, 19, 21, 23, 25, 26, 28, 30, 32, 33, 35,
                       37, 39, 41, 42, 44, 46, 48, 50]
  router: {preset: deepseek_v3, num_experts: 128, top_k: 6, groups: null}
  d_expert: 1856
  shared_experts: 1
  d_shared: 3712
  gated: false
  activation: relu2
  norm_eps: 1e-5
train:
  steps: 100000
  batch_size: 32
  seq_len: 4096
  learning_rate: 1e-4
  dtype: bfloat16
  remat: true

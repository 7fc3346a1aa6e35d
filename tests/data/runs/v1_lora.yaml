# The config of the stored run v1_lora, whose data is text.txt.
train:
  lora: {rank: 2}
  steps: 4
  batch_size: 4
  seq_len: 24
  learning_rate: 0.01
  eval_every: 2
  keep_checkpoints: 1
  sample_tokens: 0
  tensorboard: false

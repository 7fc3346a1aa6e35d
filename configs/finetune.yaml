# The defaults when model.pretrained is set. The checkpoint describes the model.
train:
  steps: 200
  batch_size: 4
  seq_len: 1024
  learning_rate: 1e-5
  weight_decay: 0
  eval_every: 50
  checkpoint_every: 50
  sample_tokens: 32

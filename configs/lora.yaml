# On top of finetune.yaml, whenever train.lora is set.
train:
  lora: {rank: 8}
  learning_rate: 2e-4

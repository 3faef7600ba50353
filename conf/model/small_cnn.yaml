# @package _global_
model:
  backbone: small_cnn
  dropout: 0.2
trainer:
  steps: 2500

# @package _global_
# Fine-tunes any timm backbone: model=timm model.backbone=NAME
defaults:
  - override /critic: transport

model:
  pretrained: true
  concat_frozen: auto  # if pretrained
  patch_mean: true
  normalise: true
  projection: 256
  dropout: 0.5
trainer:
  steps: 1000
  batch_size: 32
  lr: 0.001
  backbone_lr_scale: 0.03
  layer_decay: 0.85
  frozen_start: true
  label_smoothing: 0.1
  checkpoint_every: 100

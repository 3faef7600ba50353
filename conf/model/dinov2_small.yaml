# @package _global_
# Also the preset for freezing any other backbone: model=dinov2_small model.backbone=NAME
defaults:
  - override /critic: transport

model:
  backbone: vit_small_patch14_dinov2.lvd142m
  pretrained: true
  frozen: true
  patch_mean: true
  image_size: auto  # 196, or 224 for another DINOv2: its default 518 pixels take eight times as long
  projection: 256
  dropout: 0.5
trainer:
  steps: auto  # ten for each class, from 300 to 3,000
  lr: 0.001
  backbone_lr_scale: auto  # for a saved run whose backbone is trained

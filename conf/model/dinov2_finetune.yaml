# @package _global_
# Sized for a CPU. On a GPU, raise model.image_size and trainer.steps.
defaults:
  - timm

model:
  backbone: vit_small_patch14_dinov2.lvd142m
  image_size: 70
trainer:
  steps: 160
  backbone_lr_scale: 0.08
  batch_size: 16
  checkpoint_every: 40

# @package _global_
defaults:
  - timm

model:
  backbone: resnet18.a1_in1k
trainer:
  backbone_lr_scale: 0.5  # these weights are about 15 times as large as ResNet-50's

# @package _global_
defaults:
  - timm

model:
  backbone: resnet50.tv_in1k

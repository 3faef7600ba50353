# @package _global_
defaults:
  - override /model: dinov2_small

data:
  name: domainnet
  source: real
  target: clipart
  augment: crop_flip

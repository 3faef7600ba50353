# @package _global_
defaults:
  - override /model: dinov2_small

data:
  name: visda2017
  source: train
  target: validation
  augment: crop_flip

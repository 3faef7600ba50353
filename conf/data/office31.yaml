# @package _global_
defaults:
  - override /model: dinov2_small

data:
  name: office31
  source: amazon
  target: webcam
  augment: crop_flip

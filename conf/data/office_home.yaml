# @package _global_
defaults:
  - override /model: dinov2_small

data:
  name: office_home
  source: Art
  target: Clipart
  augment: crop_flip

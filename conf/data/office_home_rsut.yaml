# @package _global_
defaults:
  - override /model: dinov2_small

data:
  name: office_home_rsut
  source: Product
  target: Clipart
  augment: crop_flip

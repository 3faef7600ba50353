# @package _global_
defaults:
  - override /model: dinov2_small

data:
  name: shifts
  source: photo
  target: cartoon

# @package _global_
defaults:
  - override /data: shifts

data:
  source: near
  target: far
  classes: [field, grass, parking, riverlake]

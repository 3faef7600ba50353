# @package _global_
defaults:
  - override /data: shifts

data:
  source: cartoon
  target: photo

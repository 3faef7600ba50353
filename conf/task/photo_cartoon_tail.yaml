# @package _global_
defaults:
  - override /data: shifts

data:
  source: photo
  target: cartoon
  shift: 1.5

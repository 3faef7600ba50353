# @package _global_
defaults:
  - override /data: shifts

data:
  source: belgium
  target: gtsrb

# @package _global_
defaults:
  - override /data: shifts

data:
  source: gtsrb
  target: belgium

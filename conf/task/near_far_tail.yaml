# @package _global_
defaults:
  - override /data: shifts

data:
  source: near
  target: far
  shift: 1.5

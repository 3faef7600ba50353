# @package _global_
defaults:
  - override /data: shifts

data:
  source: far
  target: near

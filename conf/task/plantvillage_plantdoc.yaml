# @package _global_
defaults:
  - override /data: shifts

data:
  source: plantvillage
  target: plantdoc

# @package _global_
defaults:
  - override /data: office31

data:
  source: amazon
  target: dslr

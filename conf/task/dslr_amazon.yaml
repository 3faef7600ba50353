# @package _global_
defaults:
  - override /data: office31

data:
  source: dslr
  target: amazon

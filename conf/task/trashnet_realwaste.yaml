# @package _global_
defaults:
  - override /data: shifts

data:
  source: trashnet
  target: realwaste

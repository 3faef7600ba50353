# @package _global_
defaults:
  - override /data: shifts

data:
  source: lab1
  target: lab2

# @package _global_
defaults:
  - override /data: shifts

data:
  source: lab2
  target: lab1

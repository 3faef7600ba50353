# @package _global_
data:
  name: digits
  shift: 1.0
trainer:
  steps: 1500

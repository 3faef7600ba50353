# @package _global_
defaults:
  - override /model: small_cnn

data:
  name: mnist_blend

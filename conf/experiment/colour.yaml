# @package _global_
# From scratch on colour images: MNIST, against MNIST blended with photos.
defaults:
  - override /data: mnist_blend

data:
  shift: 1.0
hydra:
  sweeper:
    params:
      seed: 1,2,3
      method: mada,source_only

# @package _global_
# One component of the method changed at a time. Without augmentation, which would hide the differences.
defaults:
  - override /data: usps_mnist

data:
  augment: none
trainer:
  steps: 2000
hydra:
  sweeper:
    params:
      seed: 1,2
      data.shift: 2
      ablation: none,no_critic,no_uncertainty,no_graph,no_lift,balanced

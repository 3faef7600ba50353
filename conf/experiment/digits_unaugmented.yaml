# @package _global_
# USPS→MNIST with no augmentation, as in the published tables.
defaults:
  - override /data: usps_mnist

data:
  augment: none
hydra:
  sweeper:
    params:
      seed: 1,2,3
      data.shift: 0,1.5,2
      method: mada,source_only,self_training,dann,asa

# @package _global_
# USPS→MNIST with the default augmentation.
defaults:
  - override /data: usps_mnist

hydra:
  sweeper:
    params:
      seed: 1,2,3
      data.shift: 0,2
      method: mada,source_only,self_training,dann,fixmatch,mcc,cdan,sdann,iwdan,asa,deepjdot,jumbot

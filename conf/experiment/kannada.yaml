# @package _global_
# From scratch on Kannada digits by two groups of writers.
defaults:
  - override /data: shifts
  - override /model: lenet

data:
  source: main
  target: dig
  shift: 1.0
hydra:
  sweeper:
    params:
      seed: 1,2,3
      method: mada,self_training,source_only

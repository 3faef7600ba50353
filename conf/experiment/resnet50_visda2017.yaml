# @package _global_
# A fine-tuned ResNet-50 on VisDA-2017, for a GPU. These settings are untuned.
defaults:
  - override /model: resnet50
  - override /data: visda2017

trainer:
  steps: 10000
  checkpoint_every: 500
hydra:
  sweeper:
    params:
      seed: 1
      data.shift: 0,1
      method: mada,source_only,self_training

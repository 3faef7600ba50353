# @package _global_
# A fine-tuned ResNet-50 on Office-Home, for a GPU. These settings are untuned.
defaults:
  - override /model: resnet50
  - override /data: office_home

trainer:
  steps: 5000
  checkpoint_every: 500
hydra:
  sweeper:
    params:
      seed: 1
      data.source: Art,Clipart,Product,RealWorld
      data.target: Art,Clipart,Product,RealWorld
      data.shift: 0,1
      method: mada,source_only,self_training

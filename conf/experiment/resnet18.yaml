# @package _global_
# ResNet-18 fine-tuned and frozen, small enough for a CPU.
defaults:
  - override /model: resnet18

model:
  image_size: 96
  frozen_image_size: 96
trainer:
  steps: 500
hydra:
  sweeper:
    params:
      seed: 1
      task: amazon_webcam,near_far
      model.frozen: false,true
      method: mada,source_only

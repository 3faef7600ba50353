# @package _global_
# A fine-tuned ResNet-50 on Office-31, for a GPU.
defaults:
  - override /model: resnet50
  - override /data: office31

trainer:
  cuda_graph: true
hydra:
  sweeper:
    params:
      seed: 1
      task: amazon_webcam,amazon_dslr,dslr_amazon,webcam_amazon,dslr_webcam,webcam_dslr
      data.shift: 0,1
      method: mada,source_only,self_training

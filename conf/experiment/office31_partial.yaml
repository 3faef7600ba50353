# @package _global_
# Office-31 on frozen DINOv2-S, with 10 of the 31 classes in the target.
defaults:
  - override /data: office31

data:
  classes: [back_pack, bike, calculator, headphones, keyboard, laptop_computer, monitor, mouse, mug, projector]
hydra:
  sweeper:
    params:
      seed: 1,2,3
      data.source: amazon,dslr,webcam
      data.target: amazon,dslr,webcam
      method: mada,source_only,self_training

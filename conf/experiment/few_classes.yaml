# @package _global_
# Office-31 on frozen DINOv2-S, with one or two of the 31 classes in the target.
defaults:
  - override /data: office31

hydra:
  sweeper:
    params:
      seed: 1
      data.classes: "[bike],[keyboard],[monitor],[mug],[bike,keyboard],[monitor,mug]"
      method: mada,source_only

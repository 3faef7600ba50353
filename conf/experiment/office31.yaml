# @package _global_
# Office-31 on frozen DINOv2-S. The pairs of a domain with itself show what adapting costs when there is no gap.
defaults:
  - override /data: office31

hydra:
  sweeper:
    params:
      seed: 1,2,3
      data.source: amazon,dslr,webcam
      data.target: amazon,dslr,webcam
      data.shift: 0,1
      method: mada,source_only,self_training

# @package _global_
# Office-31 on a frozen ResNet-50.
model:
  backbone: resnet50.tv_in1k
hydra:
  sweeper:
    params:
      seed: 1
      task: amazon_webcam,amazon_dslr,dslr_amazon,webcam_amazon,dslr_webcam,webcam_dslr

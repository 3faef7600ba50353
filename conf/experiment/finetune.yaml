# @package _global_
# DINOv2-S fine-tuned and frozen, on tasks of all six families.
hydra:
  sweeper:
    params:
      seed: 1
      task: near_far,far_near,lab2_lab1,photo_cartoon_tail,gtsrb_belgium,belgium_gtsrb,plantvillage_plantdoc,trashnet_realwaste
      model: dinov2_finetune,dinov2_small

# @package _global_
# One component of fine-tuning removed at a time.
defaults:
  - override /model: dinov2_finetune

hydra:
  sweeper:
    params:
      seed: 1
      task: near_far,photo_cartoon_tail,belgium_gtsrb,trashnet_realwaste
      ablation: weak_augmentation,no_uncertainty,no_critic,balanced

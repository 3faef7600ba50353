# @package _global_
defaults:
  - dinov2_finetune

model:
  backbone: hf-hub:timm/ViT-B-16-SigLIP
  library: open_clip
  patch_mean: false
  image_size: 80

# @package _global_
# Also the preset for any other open_clip model: model=siglip model.backbone=NAME
defaults:
  - dinov2_small

model:
  backbone: hf-hub:timm/ViT-B-16-SigLIP
  library: open_clip
  patch_mean: false

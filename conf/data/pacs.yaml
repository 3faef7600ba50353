# @package _global_
defaults:
  - override /model: dinov2_small

data:
  name: pacs
  source: photo
  target: sketch
  augment: crop_flip

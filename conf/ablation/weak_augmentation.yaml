# @package _global_
data:
  augment: crop

# @package _global_
method:
  neighbour_weight: 0.0

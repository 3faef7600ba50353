# @package _global_
method:
  lift: 0.0

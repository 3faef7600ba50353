# @package _global_
method:
  centre: false

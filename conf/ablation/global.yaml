# @package _global_
method:
  relaxation: global
